#include "daemon/coordinator/bootstrap.h"

#include "daemon/coordinator/lifecycle.h"
#include "daemon/coordinator/placement.h"
#include "daemon/coordinator/registry.h"
#include "daemon/coordinator/stall.h"

/* Starting a transport may take long. A node notices by itself if its worker hangs. */
#define PHASE_TIMEOUT (180 * SBN_SECOND)

/* Exchanges are counted in 64 bits, which a million a second would not fill in 400,000 years. */
#define MOST_REPLIES (UINT64_MAX / 4 * 3)

static void send_start(const struct global_group *group, uint32_t node)
{
    uint8_t nonces[SBN_MAX_NODE_RANKS][SBN_NONCE_SIZE];
    int count = group->nodes.placed[node].count;
    for (int i = 0; i < count; i++)
        memcpy(nonces[i], group->registry.ranks[rank_on_node(group, node, i)].nonce,
               SBN_NONCE_SIZE);
    struct cluster_message start = message_about(group, CLUSTER_START);
    start.node = node;
    start.why = lifecycle_fallback(group);
    start.start.size = group->size;
    start.start.topology = group->placement.topology.encoded;
    start.start.nonces = (struct span){nonces[0], count * SBN_NONCE_SIZE};
    send_to_node(peer_of_node(group, node), &start);
}

void bootstrap_start(struct global_group *group, uint64_t now)
{
    if (!placement_compute(group, now))
        return;
    uint32_t last = MAX(group->bootstrap.generation, group->registry.newest_generation);
    group->bootstrap = (struct bootstrap){.generation = last + 1, .fewest_replies = UINT64_MAX};
    lifecycle_enter(group, GLOBAL_OPENING, now);
    for (uint32_t node = 0; node < group->placement.topology.nodes; node++)
        send_start(group, node);
    registry_note_sent(group, CLUSTER_START);
}

static void send_neighbours(const struct global_group *group, uint32_t node)
{
    struct schedule schedule;
    schedule_make(&schedule, (int)node, (int)group->placement.topology.nodes);
    struct cluster_message advance = message_about(group, CLUSTER_ADVANCE);
    advance.advance.phase = PHASE_ADMITTING;
    advance.advance.resume_at = group->bootstrap.fewest_replies + 1;
    advance.advance.replays = group->bootstrap.most_replies != group->bootstrap.fewest_replies;
    const struct remote_worker **remote = advance.advance.remotes;
    for (int i = 0; i < schedule.neighbour_count; i++)
        *remote++ = &group->nodes.starting[schedule.neighbours[i]].worker;
    if (schedule_find_neighbour(&schedule, 0) < 0)
        *remote++ = &group->nodes.starting[0].worker;
    advance.advance.remote_count = (uint32_t)(remote - advance.advance.remotes);
    send_to_node(peer_of_node(group, node), &advance);
}

static void begin_admitting(struct global_group *group, uint64_t now)
{
    const struct topology *topology = &group->placement.topology;
    const struct starting_node *nodes = group->nodes.starting;
    uint64_t fewest = group->bootstrap.fewest_replies, most = group->bootstrap.most_replies;
    if (most - fewest > 1 || most > MOST_REPLIES)
        lifecycle_end(group, END_BROKEN,
                      SBN_ERROR(SBN_ERR_PROTOCOL,
                                "the ranks' segments hold from %" PRIu64 " to %" PRIu64
                                " replies, so one has been overwritten",
                                fewest, most),
                      now);
    for (uint32_t node = 1; node < topology->nodes && has_workers(group); node++) {
        const char *first = nodes[0].worker.address.settings,
                   *other = nodes[node].worker.address.settings;
        if (strcmp(first, other) == 0)
            continue;
        const struct sbn_error *why =
            SBN_ERROR(SBN_ERR_NETWORK, "%s has \"%s\", and %s has \"%s\"; give all nodes the same",
                      topology->names[0].host, first, topology->names[node].host, other);
        if (!lifecycle_fall_back(group, why, now))
            lifecycle_end(group, END_BROKEN, why, now);
    }
    if (!has_workers(group))
        return;
    stall_start(group, fewest);
    lifecycle_enter(group, GLOBAL_ADMITTING, now);
    for (uint32_t node = 0; node < topology->nodes; node++)
        send_neighbours(group, node);
}

void bootstrap_receive(struct global_group *group, const struct cluster_message *reached,
                       uint64_t now)
{
    struct bootstrap *bootstrap = &group->bootstrap;
    struct starting_node *node = &group->nodes.starting[reached->node];
    enum phase phase = reached->reached.phase;
    if ((int)phase != (int)group->lifecycle.state || node->phase == phase)
        return;
    node->phase = phase;
    if (phase == PHASE_OPEN) {
        const struct worker_address *address = reached->reached.address;
        node->worker.node = reached->node;
        node->worker.ip = group->placement.topology.names[reached->node].address;
        memcpy(&node->worker.address, address,
               offsetof(struct worker_address, bytes) + address->size);
        bootstrap->fewest_replies = MIN(bootstrap->fewest_replies, reached->reached.fewest_replies);
        bootstrap->most_replies = MAX(bootstrap->most_replies, reached->reached.most_replies);
    }
    if (++bootstrap->reached < group->placement.topology.nodes)
        return;
    bootstrap->reached = 0;
    bootstrap->elapsed = 0;
    struct cluster_message next = message_about(group, CLUSTER_ADVANCE);
    next.advance.phase = PHASE_CONNECTED;
    if (phase == PHASE_OPEN) {
        begin_admitting(group, now);
    } else if (phase == PHASE_ADMITTING) {
        lifecycle_enter(group, GLOBAL_CONNECTING, now);
        broadcast(group, &next);
    } else {
        lifecycle_enter(group, GLOBAL_RUNNING, now);
        next.type = CLUSTER_RUN;
        broadcast(group, &next);
        registry_note_sent(group, CLUSTER_RUN);
    }
}

void bootstrap_describe(const struct global_group *group, struct sbn_error *why)
{
    const struct global_placement *placement = &group->placement;
    bool connects = group->lifecycle.state == GLOBAL_CONNECTING;
    sbn_error_set(why, SBN_ERR_NETWORK, "the worker did not %s on", connects ? "connect" : "start");
    for (uint32_t node = 0, named = 0; node < placement->topology.nodes && named < 8; node++)
        if ((int)group->nodes.starting[node].phase != (int)group->lifecycle.state)
            sbn_error_append(why, "%s %s", named++ ? "," : "",
                             placement->topology.names[node].host);
    if (connects)
        sbn_error_append(why, "; see whether a firewall blocks the transport's ports%s",
                         lifecycle_fallback(group)->status ? "" : ", or its fabric is down");
}

uint64_t bootstrap_tick(struct global_group *group, uint64_t connect_timeout, uint64_t now)
{
    const struct global_lifecycle *lifecycle = &group->lifecycle;
    uint64_t timeout = lifecycle->state == GLOBAL_CONNECTING ? connect_timeout : PHASE_TIMEOUT;
    struct sbn_error why = lifecycle->error;
    group->bootstrap.elapsed += sbn_running_time(MAX(group->ticked_at, lifecycle->since), now);
    /* A worker needs every segment. */
    if (group->registry.departed) {
        lifecycle_restart(group, &why, now);
    } else if (group->bootstrap.elapsed >= timeout) {
        bootstrap_describe(group, &why);
        lifecycle_retry_transport(
            group, SBN_ERROR(SBN_ERR_NETWORK, "within %g s, %s", sbn_seconds(timeout), why.text),
            true, now);
    }
    return now + SBN_SECOND / 4;
}
