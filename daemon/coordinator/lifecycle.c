#include "daemon/coordinator/lifecycle.h"

#define PAUSE_PER_RESTART (20 * SBN_MILLISECOND)
#define LONGEST_PAUSE (300 * SBN_MILLISECOND)

/* How long a group's end is kept for ranks that were away. */
#define END_KEPT_FOR (60 * SBN_SECOND)

/* A first join gives up soon. Later, a failure to connect may be a partition, which may heal. */
enum { MOST_FAILURES_IN_A_JOIN = 3, MOST_FAILURES = 10 };

void lifecycle_enter(struct global_group *group, enum global_state state, uint64_t now)
{
    enum { OR_STOP = TO(GLOBAL_RENDEZVOUS) | TO(GLOBAL_ENDED) };
    static const struct state states[] = {{"rendezvous", TO(GLOBAL_OPENING) | TO(GLOBAL_ENDED)},
                                          {"opening", TO(GLOBAL_ADMITTING) | OR_STOP},
                                          {"admitting", TO(GLOBAL_CONNECTING) | OR_STOP},
                                          {"connecting", TO(GLOBAL_RUNNING) | OR_STOP},
                                          {"running", OR_STOP},
                                          {"ended", 0}};
    log_transition("coordinator of group", group->name, states, group->lifecycle.state, state);
    if (state == GLOBAL_RUNNING) {
        group->lifecycle.error.status = SBN_OK;
        group->lifecycle.error_is_notice = false;
        group->lifecycle.restarts = 0;
    }
    group->lifecycle.state = state;
    group->lifecycle.since = now;
}

void lifecycle_restart(struct global_group *group, const struct sbn_error *why, uint64_t now)
{
    struct global_lifecycle *lifecycle = &group->lifecycle;
    if (!has_workers(group))
        return;
    lifecycle_enter(group, GLOBAL_RENDEZVOUS, now);
    lifecycle->error = *why;
    lifecycle->error_is_notice = false;
    lifecycle->restart_at = now + MIN(lifecycle->restarts * PAUSE_PER_RESTART, LONGEST_PAUSE);
    lifecycle->restarts += lifecycle->restarts < 1000;
}

const struct sbn_error *lifecycle_fallback(const struct global_group *group)
{
    static const struct sbn_error none;
    if (group->registry.requires_fabric || group->placement.topology.nodes < 2)
        return &none;
    return group->lifecycle.fallback.status ? &group->lifecycle.fallback
                                            : &group->registry.no_fabric;
}

bool lifecycle_fall_back(struct global_group *group, const struct sbn_error *why, uint64_t now)
{
    if (group->registry.requires_fabric || group->placement.topology.nodes < 2 ||
        lifecycle_fallback(group)->status)
        return false;
    sbn_error_set(&group->lifecycle.fallback, SBN_ERR_NETWORK, "%s", why->text);
    lifecycle_restart(group, why, now);
    return true;
}

void lifecycle_retry_transport(struct global_group *group, const struct sbn_error *why,
                               bool is_notice, uint64_t now)
{
    bool was_running = group->lifecycle.state == GLOBAL_RUNNING, has_run = group->registry.has_run;
    int failures = group->lifecycle.transport_failures += was_running || !has_run;
    struct setback setback = {is_notice ? SETBACK_TIMEOUT : SETBACK_CONNECTION,
                              group->lifecycle.state != GLOBAL_OPENING, was_running,
                              ++group->lifecycle.fabric_failures};
    if (points_to_the_fabric(setback) && lifecycle_fall_back(group, why, now))
        return;
    if (failures >= (has_run ? MOST_FAILURES : MOST_FAILURES_IN_A_JOIN)) {
        lifecycle_end(group, END_BROKEN,
                      SBN_ERROR(SBN_ERR_NETWORK, "the transport failed %d times in a row: %s",
                                failures, why->text),
                      now);
        return;
    }
    lifecycle_restart(group, why, now);
    /* One failure in a running group is what any crash of a neighbour looks like. */
    group->lifecycle.error_is_notice = is_notice || !was_running;
}

void lifecycle_clear_transport_failures(struct global_group *group)
{
    group->lifecycle.transport_failures = group->lifecycle.fabric_failures = 0;
    group->lifecycle.error_is_notice = false;
}

struct cluster_message end_message(const struct global_group *group)
{
    struct cluster_message end = message_about(group, CLUSTER_END);
    end.kind = (uint8_t)group->lifecycle.end_kind;
    end.why = &group->lifecycle.error;
    return end;
}

void refuse_rank(struct peer *node, const char *id, const uint8_t *nonce,
                 const struct sbn_error *why)
{
    struct cluster_message refusal = {CLUSTER_REFUSE, id, .why = why};
    memcpy(refusal.refused_nonce, nonce, SBN_NONCE_SIZE);
    send_to_node(node, &refusal);
}

void lifecycle_end(struct global_group *group, enum end_kind kind, const struct sbn_error *why,
                   uint64_t now)
{
    if (group->lifecycle.state == GLOBAL_ENDED)
        return;
    bool all_are_told = group->registry.registered == group->size || kind == END_FINISHED ||
                        !has_incarnation(group->incarnation);
    lifecycle_enter(group, GLOBAL_ENDED, now);
    group->lifecycle.end_kind = kind;
    group->lifecycle.error = *why;
    group->lifecycle.forget_at = all_are_told ? 0 : now + END_KEPT_FOR;
    struct cluster_message end = end_message(group);
    if (has_incarnation(group->incarnation))
        broadcast(group, &end);
    for (int number = 0; number < group->size; number++) {
        const struct registered_rank *rank = &group->registry.ranks[number];
        if (rank->peer && !rank->has_incarnation && rank->departure == PRESENT)
            refuse_rank(rank->peer, group->id, rank->nonce, why);
    }
}
