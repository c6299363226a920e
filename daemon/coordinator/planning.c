/* Starts an epoch. Each phase waits for every node, and each wait has its reason:
 *
 *   open       old workers have stopped writing, so the reply counters are final
 *   admitting  every worker knows whom to let in before any connects
 *   connected  no rank hears that it has joined until the transport works */
#include "daemon/coordinator/assembly.h"

#include <inttypes.h>
#include <sys/param.h>

/* Starting a transport may take long. A node notices by itself if its worker hangs. */
#define PHASE_PATIENCE (180 * SBN_SECOND)

/* Exchanges are counted in 64 bits, which a million a second would not fill in 400,000 years. */
#define MOST_REPLIES (UINT64_MAX / 4 * 3)

/* A first join gives up soon. Later a failure to connect may be a partition, and has the timeout.
 */
enum { MOST_TRIES_TO_JOIN = 3, MOST_FRUITLESS_EPOCHS = 10 };

/* This daemon may listen on a wildcard, or be dialled through loopback. Then its address in the
 * group is the one at which the other nodes reach it. */
static void locate_self(struct assembly *assembly, struct directory *directory)
{
    const struct peer *other = NULL;
    int own_rank = -1;
    for (int rank = 0; rank < assembly->size; rank++) {
        if (assembly->seats[rank].peer->is_self)
            own_rank = rank;
        else if (!other)
            other = assembly->seats[rank].peer;
    }
    if (own_rank >= 0 && other)
        directory->names[directory->node_of_rank[own_rank]].address = other->own_address;
}

static bool draw_up_directory(struct assembly *assembly)
{
    uint64_t visit = ++assembly->coordinator->visit;
    uint32_t nodes = 0;
    for (int rank = 0; rank < assembly->size; rank++) {
        struct peer *peer = assembly->seats[rank].peer;
        peer->number = peer->visit == visit ? peer->number : nodes++;
        peer->visit = visit;
    }
    struct directory directory;
    if (!directory_create(&directory, assembly->size, nodes))
        return false;
    for (int rank = 0; rank < assembly->size; rank++) {
        const struct peer *peer = assembly->seats[rank].peer;
        directory.node_of_rank[rank] = (uint16_t)peer->number;
        memcpy(directory.names[peer->number].host, peer->host, sizeof peer->host);
        directory.names[peer->number].address = peer->address;
    }
    locate_self(assembly, &directory);
    if (directory_encode(&directory))
        return assembly_adopt(assembly, &directory);
    directory_free(&directory);
    return false;
}

static void enter_phase(struct assembly *assembly, enum phase phase, uint64_t now)
{
    assembly->phase = phase;
    assembly->sites_in_phase = 0;
    assembly->since = now;
}

static void send_plan(struct assembly *assembly, uint32_t node)
{
    struct site *site = &assembly->sites[node];
    const struct node_name *name = &assembly->directory.names[node];
    uint8_t nonces[SBN_MAX_NODE_RANKS][SBN_NONCE_SIZE];
    for (int i = 0; i < site->count; i++) {
        int rank = assembly->ranks_by_node[site->first + i];
        struct seat *seat = &assembly->seats[rank];
        memcpy(nonces[i], seat->nonce, SBN_NONCE_SIZE);
        seat->enrolled = true;
        assembly->round.who[rank] = (struct entrant){seat->pid, name->host, seat->timeout_ns,
                                                     &site->abandonment, &site->rejection};
    }
    site->contact.node = node;
    site->contact.address = name->address;
    struct dispatch plan = assembly_dispatch(assembly, DISPATCH_PLAN);
    plan.node = node;
    plan.plan.size = assembly->size;
    plan.plan.directory = assembly->directory.encoded;
    plan.plan.nonces = (struct span){nonces[0], site->count * SBN_NONCE_SIZE};
    peer_send(site_peer(assembly, node), &plan);
}

void planning_begin(struct assembly *assembly, uint64_t now)
{
    if (!draw_up_directory(assembly)) {
        assembly_end_for_memory(assembly, now);
        return;
    }
    for (uint32_t node = 0; node < assembly->directory.nodes; node++) {
        if (assembly->sites[node].count <= SBN_MAX_NODE_RANKS)
            continue;
        struct sbn_error why;
        sbn_error_set(&why, SBN_ERR_LIMIT, "%s has %d of the group's ranks; the limit is %d",
                      assembly->directory.names[node].host, assembly->sites[node].count,
                      SBN_MAX_NODE_RANKS);
        assembly_end(assembly, END_BROKEN, &why, now);
        return;
    }
    assembly->state = SETTING_UP;
    assembly->epoch++;
    assembly->fewest_replies = UINT64_MAX;
    assembly->most_replies = 0;
    assembly->watched = assembly->stuck_since = 0;
    enter_phase(assembly, PHASE_OPEN, now);
    for (uint32_t node = 0; node < assembly->directory.nodes; node++)
        send_plan(assembly, node);
}

static sbn_status check_openings(const struct assembly *assembly, struct sbn_error *error)
{
    if (assembly->most_replies - assembly->fewest_replies > 1 ||
        assembly->most_replies > MOST_REPLIES)
        return sbn_fail(error, SBN_ERR_PROTOCOL,
                        "the ranks' segments hold from %" PRIu64 " to %" PRIu64
                        " replies, so one has been overwritten",
                        assembly->fewest_replies, assembly->most_replies);
    const char *first = assembly->sites[0].contact.card.settings;
    for (uint32_t node = 1; node < assembly->directory.nodes; node++) {
        const char *settings = assembly->sites[node].contact.card.settings;
        if (strcmp(first, settings) != 0)
            return sbn_fail(error, SBN_ERR_NETWORK,
                            "%s has \"%s\", and %s has \"%s\"; give all nodes the same",
                            assembly->directory.names[0].host, first,
                            assembly->directory.names[node].host, settings);
    }
    return SBN_OK;
}

static void send_contacts(struct assembly *assembly, uint32_t node)
{
    struct schedule schedule;
    schedule_make(&schedule, (int)node, (int)assembly->directory.nodes);
    struct dispatch order = assembly_dispatch(assembly, DISPATCH_ADVANCE);
    order.advance.phase = PHASE_ADMITTING;
    order.advance.resume_at = assembly->fewest_replies + 1;
    order.advance.replays = assembly->most_replies != assembly->fewest_replies;
    const struct contact **contact = order.advance.contacts;
    for (int i = 0; i < schedule.neighbour_count; i++)
        *contact++ = &assembly->sites[schedule.neighbours[i]].contact;
    if (schedule_find_neighbour(&schedule, 0) < 0)
        *contact++ = &assembly->sites[0].contact;
    order.advance.contact_count = (uint32_t)(contact - order.advance.contacts);
    peer_send(site_peer(assembly, node), &order);
}

static void begin_admitting(struct assembly *assembly, uint64_t now)
{
    struct sbn_error why;
    if (check_openings(assembly, &why)) {
        assembly_end(assembly, END_BROKEN, &why, now);
        return;
    }
    if (assembly->fewest_replies != assembly->settled)
        assembly->fruitless = 0;
    assembly->settled = assembly->fewest_replies;
    enter_phase(assembly, PHASE_ADMITTING, now);
    for (uint32_t node = 0; node < assembly->directory.nodes; node++)
        send_contacts(assembly, node);
}

static void begin_connecting(struct assembly *assembly, uint64_t now)
{
    enter_phase(assembly, PHASE_CONNECTED, now);
    struct dispatch order = assembly_dispatch(assembly, DISPATCH_ADVANCE);
    order.advance.phase = PHASE_CONNECTED;
    assembly_broadcast(assembly, &order);
}

static void begin_running(struct assembly *assembly, uint64_t now)
{
    assembly->state = RUNNING;
    assembly->since = now;
    assembly->has_run = true;
    assembly->attempts = 0;
    assembly->setback.status = SBN_OK;
    assembly->setback_is_notice = false;
    for (int rank = 0; rank < assembly->size; rank++)
        assembly->seats[rank].join_by = SBN_NEVER;
    struct dispatch order = assembly_dispatch(assembly, DISPATCH_RUN);
    assembly_broadcast(assembly, &order);
}

void planning_receive(struct assembly *assembly, const struct dispatch *reached, uint64_t now)
{
    struct site *site = &assembly->sites[reached->node];
    if (assembly->state != SETTING_UP || reached->reached.phase != assembly->phase ||
        site->phase == assembly->phase)
        return;
    site->phase = assembly->phase;
    if (site->phase == PHASE_OPEN) {
        const struct card *card = reached->reached.card;
        memcpy(&site->contact.card, card, offsetof(struct card, bytes) + card->size);
        assembly->fewest_replies = MIN(assembly->fewest_replies, reached->reached.fewest_replies);
        assembly->most_replies = MAX(assembly->most_replies, reached->reached.most_replies);
    }
    if (++assembly->sites_in_phase < assembly->directory.nodes)
        return;
    assembly->due_at = 0;
    if (assembly->phase == PHASE_OPEN)
        begin_admitting(assembly, now);
    else if (assembly->phase == PHASE_ADMITTING)
        begin_connecting(assembly, now);
    else
        begin_running(assembly, now);
}

void planning_retry(struct assembly *assembly, const struct sbn_error *why, uint64_t now)
{
    bool was_running = assembly->state == RUNNING;
    if (!was_running && assembly->state != SETTING_UP)
        return;
    assembly->fruitless += was_running || !assembly->has_run;
    if (assembly->fruitless < (assembly->has_run ? MOST_FRUITLESS_EPOCHS : MOST_TRIES_TO_JOIN)) {
        assembly_set_back(assembly, why, now);
        /* Once is what any crash of a neighbour looks like. */
        assembly->setback_is_notice = !was_running;
        return;
    }
    struct sbn_error ending;
    sbn_error_set(&ending, SBN_ERR_NETWORK, "the transport failed %d times in a row: %s",
                  assembly->fruitless, why->text);
    assembly_end(assembly, END_BROKEN, &ending, now);
}

uint64_t planning_think(struct assembly *assembly, uint64_t now)
{
    bool connects = assembly->phase == PHASE_CONNECTED;
    uint64_t patience = connects ? assembly->coordinator->connect_patience : PHASE_PATIENCE;
    if (now < assembly->since + patience)
        return assembly->since + patience;
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_NETWORK, "within %g s, the worker did not %s on",
                  sbn_seconds(patience), connects ? "connect" : "start");
    for (uint32_t node = 0, named = 0; node < assembly->directory.nodes && named < 8; node++)
        if (assembly->sites[node].phase != assembly->phase)
            sbn_error_append(&why, "%s %s", named++ ? "," : "",
                             assembly->directory.names[node].host);
    if (connects)
        sbn_error_append(&why, "; see whether a firewall blocks the transport's ports");
    planning_retry(assembly, &why, now);
    return now;
}
