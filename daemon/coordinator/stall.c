#include "daemon/coordinator/stall.h"

#include "daemon/coordinator/lifecycle.h"
#include "daemon/coordinator/locate.h"

/* A failure waits this long for nodes that are still delivering the exchange before it. */
#define REPORT_TIMEOUT (1 * SBN_SECOND)

/* An exchange that every rank has posted takes microseconds, or else a message was lost. */
#define STUCK_AFTER (5 * SBN_SECOND)

static void settle(struct global_group *group, uint64_t sequence)
{
    if (sequence != group->stall.settled)
        lifecycle_clear_transport_failures(group);
    group->stall.settled = sequence;
}

void stall_start(struct global_group *group, uint64_t settled)
{
    struct stall *stall = &group->stall;
    settle(group, settled);
    stall->watched = stall->stuck_since = stall->exchange.sequence = 0;
    for (int rank = 0; rank < group->size; rank++) {
        int number = group->placement.topology.node_of_rank[rank];
        const struct reporting_node *node = &group->nodes.reporting[number];
        stall->exchange.who[rank] = (struct rank_identity){
            group->registry.ranks[rank].pid, group->placement.topology.names[number].host,
            &node->abandonment, &node->rejection};
    }
}

void stall_receive(struct global_group *group, const struct cluster_message *message, uint64_t now)
{
    const struct exchange_report *report = message->report;
    struct reporting_node *node = &group->nodes.reporting[message->node];
    struct stall *stall = &group->stall;
    struct exchange_state *exchange = &stall->exchange;
    const int count = group->nodes.placed[message->node].count;
    if ((int)report->count != count || report->sequence <= stall->settled)
        return;
    if (report->sequence != node->sequence)
        stall->stuck_since = 0;
    node->sequence = report->sequence;
    if (report->needs_diagnosis && report->sequence > stall->watched) {
        struct cluster_message watch = message_about(group, CLUSTER_WATCH);
        watch.watch = stall->watched = report->sequence;
        stall->watched_since = now;
        broadcast(group, &watch);
    }
    if (report->sequence < exchange->sequence)
        return;
    for (int rank = 0; rank < exchange->size && report->sequence > exchange->sequence; rank++)
        memset(&exchange->ranks[rank], 0, offsetof(struct rank_progress, request));
    exchange->sequence = report->sequence;
    node->rejection = report->rejection;
    node->abandonment = report->abandonment;
    for (int i = 0; i < count; i++) {
        struct rank_progress *rank = &exchange->ranks[rank_on_node(group, message->node, i)];
        *rank = report->ranks[i];
        rank->posted_at = sbn_time_left(now, rank->posted_at);
    }
}

/* Returns the first node that owes a report on the latest exchange, or -1. */
static int survey_nodes(struct global_group *group)
{
    const struct stall *stall = &group->stall;
    uint64_t lowest = UINT64_MAX;
    int behind = -1;
    for (uint32_t node = 0; node < group->placement.topology.nodes; node++) {
        uint64_t sequence = group->nodes.reporting[node].sequence;
        lowest = MIN(lowest, sequence);
        if (behind < 0 && sequence < stall->exchange.sequence && sequence <= stall->watched)
            behind = (int)node;
    }
    if (lowest > stall->settled + 1)
        settle(group, lowest - 1);
    return stall->watched ? behind : -1;
}

static uint64_t check_progress(struct global_group *group, bool is_stuck, int behind, uint64_t now)
{
    struct stall *stall = &group->stall;
    stall->stuck_since = !is_stuck ? 0 : stall->stuck_since ? stall->stuck_since : now;
    if (is_stuck && now >= stall->stuck_since + STUCK_AFTER) {
        lifecycle_retry_transport(
            group,
            SBN_ERROR(SBN_ERR_NETWORK, "every rank had posted, but no total reached %s for %g s",
                      behind < 0 ? "any node" : group->placement.topology.names[behind].host,
                      sbn_seconds(STUCK_AFTER)),
            true, now);
    }
    return is_stuck ? stall->stuck_since + STUCK_AFTER : SBN_NEVER;
}

static void show_wait(const struct global_group *group, const struct diagnosis *diagnosis,
                      struct group_status *status, uint64_t now)
{
    const struct exchange_state *exchange = &group->stall.exchange;
    const struct sbn_wait *longest = &group->waits.longest.wait;
    bool is_reported = longest->sequence == exchange->sequence;
    status->waits = true;
    status->waited_ns =
        is_reported ? longest->waited_ns : sbn_time_left(now, diagnosis->waiting_since);
    memcpy(&status->request, diagnosis->request, sbn_header_size(diagnosis->request));
    for (int rank = 0; rank < exchange->size; rank++)
        if (is_awaited(&exchange->ranks[rank]))
            rank_set_add(&status->awaited, rank);
    if (is_reported && longest->waited_ns >= SBN_STALL_AFTER) {
        status->stall.status = SBN_ERR_TIMEOUT;
        describe_wait(exchange, diagnosis->request, SBN_STALL_AFTER, &status->stall);
    }
}

uint64_t stall_tick(struct global_group *group, struct group_status *status, uint64_t now)
{
    const struct stall *stall = &group->stall;
    int behind = survey_nodes(group);
    status->settled = stall->settled;
    /* A silent node is not stuck: its connection will be dropped, or its reports will come. */
    bool all_heard = !status->notice.status;
    if (!stall->watched || stall->watched != stall->exchange.sequence)
        return check_progress(group, behind >= 0 && all_heard, behind, now);

    struct sbn_error failure;
    uint64_t located_at = behind < 0 ? locate_ask(group, now) : 0;
    locate_list(group, status->locations);
    const struct wait_report *expired = &group->waits.expired;
    group->stall.exchange.expired_ns =
        expired->wait.sequence == stall->exchange.sequence ? MAX(expired->timeout_ns, 1) : 0;
    struct diagnosis diagnosis = diagnose(&stall->exchange, now, &failure);
    if (diagnosis.outcome == OUTCOME_FAIL) {
        uint64_t decide_at = stall->watched_since + REPORT_TIMEOUT;
        if (behind >= 0 && now < decide_at)
            return decide_at;
        if (failure.status == SBN_ERR_TIMEOUT && now < located_at && !*status->locations->text)
            return located_at;
        if (!all_heard)
            sbn_error_append(&failure, "; %s", status->notice.text);
        if (failure.status == SBN_ERR_TIMEOUT)
            append_locations(&failure, status->locations);
        lifecycle_end(group, END_FAILED, &failure, now);
        return now;
    }
    bool is_stuck = all_heard && (behind >= 0 || diagnosis.outcome == OUTCOME_MERGE);
    uint64_t deadline = check_progress(group, is_stuck, behind, now);
    if (diagnosis.outcome == OUTCOME_MERGE || !diagnosis.request)
        return deadline;
    /* Until a node has answered, its ranks would seem to be missing. */
    uint64_t show_at = behind < 0 ? now : stall->watched_since + REPORT_TIMEOUT / 2;
    if (now >= show_at)
        show_wait(group, &diagnosis, status, now);
    return MIN(MIN(deadline, now >= show_at ? SBN_NEVER : show_at), diagnosis.deadline);
}
