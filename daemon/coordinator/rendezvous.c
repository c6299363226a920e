#include "daemon/coordinator/rendezvous.h"

#include "daemon/coordinator/bootstrap.h"
#include "daemon/coordinator/lifecycle.h"
#include "daemon/coordinator/registry.h"

#include <sodium.h>

/* No event says when the ranks of another group go. */
#define RETURN_CHECK (1 * SBN_SECOND)

void append_absent_ranks(const struct global_group *group, uint64_t waited_ns,
                         struct sbn_error *sentence)
{
    struct rank_set absent = {{0}};
    for (int rank = 0; rank < group->size; rank++)
        if (!group->registry.ranks[rank].peer)
            rank_set_add(&absent, rank);
    append_ranks(sentence, &absent);
    sbn_error_append(sentence, " of %d did not join within %g s", group->size,
                     sbn_seconds(waited_ns));
}

/* A rank that has gone took its segment along. One that died is the better explanation. */
static void end_for_departure(struct global_group *group, uint64_t now)
{
    const struct registry *registry = &group->registry;
    int named = 0;
    for (int rank = 0; rank < group->size; rank++)
        if (registry->ranks[rank].departure > registry->ranks[named].departure)
            named = rank;
    bool left = registry->ranks[named].departure == LEFT;
    struct sbn_error why = blame_rank(group, named);
    sbn_error_append(&why, "%s%s", left ? " left" : " exited or was killed",
                     registry->has_run ? ", and the group cannot form again without it"
                                       : " while the group was forming");
    if (registry->has_run && group->lifecycle.error.status)
        sbn_error_append(&why, " (%s)", group->lifecycle.error.text);
    lifecycle_end(group, left && registry->has_run ? END_RANK_LEFT : END_BROKEN, &why, now);
}

/* Where `group` lacks a rank, `other` supplies it. Returns false if neither has it. */
static bool compute_incarnation(const struct global_group *group, const struct global_group *other,
                                uint8_t incarnation[SBN_INCARNATION_SIZE])
{
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, NULL, 0, SBN_INCARNATION_SIZE);
    for (int number = 0; number < group->size; number++) {
        const struct registered_rank *rank = &group->registry.ranks[number];
        rank = rank->peer ? rank : &other->registry.ranks[number];
        if (!rank->peer)
            return false;
        crypto_generichash_update(&hash, rank->nonce, SBN_NONCE_SIZE);
    }
    return crypto_generichash_final(&hash, incarnation, SBN_INCARNATION_SIZE) == 0;
}

/* The last coordinator may have died when only some segments had the incarnation. The hash tells
 * the other ranks from those of a job that has been started anew, but only once all are there.
 * Until then, this returns the group that holds them. */
static const struct global_group *adopt_new_ranks(struct global_group *group,
                                                  struct global_group *groups)
{
    uint8_t incarnation[SBN_INCARNATION_SIZE] = {0};
    struct global_group *other = global_group_find(groups, group->id, incarnation);
    if (!other || other->size != group->size)
        return NULL;
    if (!compute_incarnation(group, other, incarnation))
        return other;
    if (!other->registry.departed && same_incarnation(incarnation, group->incarnation))
        registry_adopt(group, other);
    return NULL;
}

static void complete(struct global_group *group, uint64_t now)
{
    uint8_t incarnation[SBN_INCARNATION_SIZE] = {0};
    compute_incarnation(group, group, incarnation);
    if (has_incarnation(group->incarnation) && !same_incarnation(incarnation, group->incarnation)) {
        lifecycle_end(group, END_BROKEN,
                      SBN_ERROR(SBN_ERR_PROTOCOL,
                                "the ranks' segments are not the ones that the group formed with"),
                      now);
        return;
    }
    memcpy(group->incarnation, incarnation, sizeof incarnation);
    rendezvous_release(group);
    bootstrap_start(group, now);
}

static uint64_t ask_for_topology(struct global_group *group, uint64_t now)
{
    if (!group->topology_asked_at || now >= group->topology_asked_at + SBN_SECOND) {
        struct cluster_message question = message_about(group, CLUSTER_GET_TOPOLOGY);
        /* The nodes are asked in turn, since one may be silent or have a damaged copy. */
        int rank = (int)(now / SBN_SECOND % group->size);
        while (!group->registry.ranks[rank].peer)
            rank = (rank + 1) % group->size;
        send_to_node(group->registry.ranks[rank].peer, &question);
        group->topology_asked_at = now;
    }
    return group->topology_asked_at + SBN_SECOND;
}

/* Its own connection to the coordinator may take much longer to come back than this one. */
static bool says_it_is_empty(struct global_group *group, uint32_t number, uint64_t now)
{
    struct awaited_node *node = &group->nodes.awaited[number];
    struct cluster_message question = message_about(group, CLUSTER_GET_RANKS);
    question.node = number;
    if (now >= node->asked_at + SBN_WAIT_REPORTS / 2) {
        send_to_node(node->daemon, &question);
        node->asked_at = now;
    }
    return node->empty_at && now - node->empty_at <= 3 * SBN_WAIT_REPORTS;
}

void rendezvous_note_empty(struct global_group *group, const struct peer *from, uint32_t number,
                           uint64_t now)
{
    if (number >= group->placement.topology.nodes)
        return;
    struct awaited_node *node = &group->nodes.awaited[number];
    if (node->daemon == from)
        node->empty_at = now;
}

static void await_node(struct global_group *group, uint32_t number,
                       const struct global_group *undecided, struct net *net, bool is_private,
                       uint64_t now)
{
    struct awaited_node *node = &group->nodes.awaited[number];
    const struct peer *daemon = NULL;
    int missing = -1;
    for (int i = group->nodes.placed[number].count - 1; i >= 0; i--) {
        int rank = rank_on_node(group, number, i);
        if (group->registry.ranks[rank].peer)
            daemon = group->registry.ranks[rank].peer;
        else if (!undecided || !undecided->registry.ranks[rank].peer)
            missing = rank;
    }
    /* A daemon that has come back to no ranks knows of no group, so it is dialled to find out. */
    const struct address *address = &group->placement.topology.names[number].address;
    if (missing >= 0 && !daemon && !node->daemon)
        node->daemon = net_dial(net, address->port ? ADDRESS_TEXT(address) : "");
    daemon = daemon ? daemon : node->daemon;
    bool is_awaited = missing >= 0 && daemon;
    bool has_ended = is_awaited && is_private &&
                     peer_has_ended(daemon, group->registry.ranks[missing].was_closed);
    bool is_back = is_awaited && peer_is_heard(daemon) &&
                   (daemon != node->daemon || says_it_is_empty(group, number, now));
    const struct wait_clock *clock = &group->waits.clock;
    if (wait_clock_has_run(clock, &node->back_since, is_back, SBN_RETURN_TIMEOUT))
        lifecycle_end(
            group, END_BROKEN,
            SBN_ERROR(SBN_ERR_PEER,
                      "%s has gone or is stopped: its daemon has come back, and it has not",
                      blame_rank(group, missing).text),
            now);
    if (wait_clock_has_run(clock, &node->ended_since, has_ended, SBN_RETURN_TIMEOUT))
        lifecycle_end(group, END_BROKEN,
                      SBN_ERROR(SBN_ERR_PEER,
                                "%s cannot go on: its private daemon has ended for good",
                                blame_rank(group, missing).text),
                      now);
}

uint64_t rendezvous_tick(struct global_group *group, struct global_group *groups, struct net *net,
                         bool is_private, uint64_t now)
{
    if (group->registry.departed) {
        end_for_departure(group, now);
        return SBN_NEVER;
    }
    bool resumes = has_incarnation(group->incarnation);
    const struct global_group *undecided =
        resumes && group->registry.registered < group->size ? adopt_new_ranks(group, groups) : NULL;
    if (group->registry.registered == group->size) {
        if (now >= group->lifecycle.restart_at)
            complete(group, now);
        return group->lifecycle.restart_at;
    }
    if (!resumes)
        return SBN_NEVER;
    if (!group->nodes.placed)
        return ask_for_topology(group, now);
    for (uint32_t node = 0; node < group->placement.topology.nodes; node++)
        await_node(group, node, undecided, net, is_private, now);
    return undecided ? now + RETURN_CHECK : SBN_NEVER;
}

void rendezvous_release(struct global_group *group)
{
    for (uint32_t number = 0; number < group->placement.topology.nodes; number++) {
        struct awaited_node *node = &group->nodes.awaited[number];
        if (node->daemon)
            net_release(node->daemon);
        node->daemon = NULL;
    }
}
