/* Looks into an exchange that a node is concerned about. Every node is told to report on it until
 * it has passed, so one judge sees all ranks, and all get the same sentence. */
#include "daemon/coordinator/assembly.h"

#include <sys/param.h>

/* A failure waits this long for nodes that are still delivering the exchange before it. */
#define STRAGGLER_PATIENCE (1 * SBN_SECOND)

/* An exchange that every rank has posted takes microseconds, or else a message was lost. */
#define STUCK_AFTER (5 * SBN_SECOND)

static void watch(struct assembly *assembly, uint64_t sequence, uint64_t now)
{
    assembly->watched = sequence;
    assembly->watched_since = now;
    struct dispatch order = assembly_dispatch(assembly, DISPATCH_WATCH);
    order.watch = sequence;
    assembly_broadcast(assembly, &order);
}

void inquiry_receive(struct assembly *assembly, const struct dispatch *dispatch, uint64_t now)
{
    const struct report *report = dispatch->report;
    struct site *site = &assembly->sites[dispatch->node];
    struct round *round = &assembly->round;
    if (assembly->state == GATHERING || (int)report->count != site->count ||
        report->sequence <= assembly->settled)
        return;
    assembly->due_at = 0;
    if (report->sequence != site->sequence)
        assembly->stuck_since = 0;
    site->sequence = report->sequence;
    if (report->concerned && report->sequence > assembly->watched)
        watch(assembly, report->sequence, now);
    if (report->sequence < round->sequence)
        return;
    if (report->sequence > round->sequence)
        for (int rank = 0; rank < round->size; rank++)
            memset(&round->ranks[rank], 0, offsetof(struct attendance, request));
    round->sequence = report->sequence;
    site->rejection = report->rejection;
    site->abandonment = report->abandonment;
    for (int i = 0; i < site->count; i++) {
        struct attendance *at = &round->ranks[assembly->ranks_by_node[site->first + i]];
        *at = report->ranks[i];
        at->posted_at = sbn_time_left(now, at->posted_at);
    }
}

/* Returns the first node that owes a report on the latest exchange, or -1. */
static int survey_sites(struct assembly *assembly)
{
    uint64_t lowest = UINT64_MAX;
    int behind = -1;
    for (uint32_t node = 0; node < assembly->directory.nodes; node++) {
        uint64_t sequence = assembly->sites[node].sequence;
        lowest = MIN(lowest, sequence);
        if (behind < 0 && sequence < assembly->round.sequence && sequence <= assembly->watched)
            behind = (int)node;
    }
    if (lowest > assembly->settled + 1) {
        assembly->settled = lowest - 1;
        assembly->fruitless = 0;
    }
    return assembly->watched ? behind : -1;
}

static uint64_t check_progress(struct assembly *assembly, bool is_stuck, int behind, uint64_t now)
{
    assembly->stuck_since = !is_stuck ? 0 : assembly->stuck_since ? assembly->stuck_since : now;
    if (!is_stuck || now < assembly->stuck_since + STUCK_AFTER)
        return is_stuck ? assembly->stuck_since + STUCK_AFTER : SBN_NEVER;
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_NETWORK, "every rank had posted, but no total reached %s for %g s",
                  behind < 0 ? "any node" : assembly->directory.names[behind].host,
                  sbn_seconds(STUCK_AFTER));
    planning_retry(assembly, &why, now);
    assembly->setback_is_notice = true;
    return now;
}

static uint64_t show_wait(const struct round *round, const struct judgement *judgement,
                          struct view *view, uint64_t now)
{
    view->waits = true;
    view->waited_ns = sbn_time_left(now, judgement->waiting_since);
    memcpy(&view->request, judgement->request, sbn_header_size(judgement->request));
    for (int rank = 0; rank < round->size; rank++)
        if (!round->ranks[rank].posted)
            rank_set_add(&view->awaited, rank);
    if (view->waited_ns < STALL_WARNING_AFTER)
        return judgement->waiting_since + STALL_WARNING_AFTER;
    view->stall.status = SBN_ERR_TIMEOUT;
    round_describe_wait(round, judgement->request, STALL_WARNING_AFTER, &view->stall);
    return SBN_NEVER;
}

uint64_t inquiry_think(struct assembly *assembly, struct view *view, uint64_t now)
{
    const struct round *round = &assembly->round;
    int behind = survey_sites(assembly);
    view->settled = assembly->settled;
    /* A silent node is not stuck: its link will be dropped, or its reports will come. */
    bool all_heard = !view->notice.status;
    if (!assembly->watched || assembly->watched != round->sequence)
        return check_progress(assembly, behind >= 0 && all_heard, behind, now);

    struct sbn_error failure;
    struct judgement judgement = round_judge(round, now, &failure);
    if (judgement.verdict == VERDICT_FAIL) {
        uint64_t decide_at = assembly->watched_since + STRAGGLER_PATIENCE;
        if (behind >= 0 && failure.status != SBN_ERR_TIMEOUT && now < decide_at)
            return decide_at;
        if (!all_heard)
            sbn_error_append(&failure, "; %s", view->notice.text);
        assembly_end(assembly, END_FAILED, &failure, now);
        return now;
    }
    bool is_stuck = all_heard && (behind >= 0 || judgement.verdict == VERDICT_MERGE);
    uint64_t due_at = check_progress(assembly, is_stuck, behind, now);
    if (judgement.verdict == VERDICT_MERGE || !judgement.request)
        return due_at;
    /* Until a node has answered, its ranks would seem to be missing. */
    uint64_t show_at = behind < 0 ? now : assembly->watched_since + STRAGGLER_PATIENCE / 2;
    uint64_t next = now >= show_at ? show_wait(round, &judgement, view, now) : show_at;
    return MIN(MIN(due_at, next), judgement.judge_again_at);
}
