#include "daemon/worker/reporter.h"

#include "proto/atomic.h"
#include "proto/clock.h"

#include <string.h>
#include <sys/param.h>

#define LONG_WAIT (100 * SBN_MILLISECOND)

uint64_t reporter_deadline(const struct reporter *reporter, const struct hub *hub)
{
    uint64_t deadline = SBN_NEVER;
    if (hub->posted == 0 || reporter->concerned_at == hub->sequence)
        return deadline;
    uint64_t patience = MIN(LONG_WAIT, hub->board->assignment.shortest_timeout_ns);
    for (int rank = 0; rank < hub->size; rank++)
        if (hub->ranks[rank].posted)
            deadline = MIN(deadline, hub->ranks[rank].posted_at + patience);
    return deadline;
}

static bool has_odd_rank(const struct hub *hub)
{
    for (int rank = 0; rank < hub->size; rank++) {
        const struct attendance *at = &hub->ranks[rank];
        if (is_gone(at) || at->out_of_turn || at->rejected > hub->rejected)
            return true;
    }
    return false;
}

static void copy_explanations(struct report *report, const struct hub *hub)
{
    int most_rejected = 0, quitter = -1;
    for (int rank = 0; rank < hub->size; rank++) {
        const struct attendance *at = &hub->ranks[rank];
        if (at->rejected > hub->ranks[most_rejected].rejected)
            most_rejected = rank;
        if (quitter < 0 && at->abandoned && !at->posted)
            quitter = rank;
    }
    static const struct sbn_error none;
    report->rejection =
        hub->ranks[most_rejected].rejected ? hub->segments[most_rejected]->rejection : none;
    report->abandonment = quitter >= 0 ? hub->segments[quitter]->abandonment : none;
}

static void write_report(const struct hub *hub, bool concerned)
{
    struct board *board = hub->board;
    struct report *report = &board->worker.report;
    /* The daemon must see the odd version before any of the new contents. */
    sbn_announce(&board->worker.report_version, board->worker.report_version + 1);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    report->sequence = hub->sequence;
    report->concerned = concerned;
    report->count = hub->size;
    memcpy(report->ranks, hub->ranks, hub->size * sizeof *hub->ranks);
    copy_explanations(report, hub);
    sbn_store(&board->worker.report_version, board->worker.report_version + 1);
}

bool reporter_update(struct reporter *reporter, const struct hub *hub, bool unfit, uint64_t now)
{
    uint64_t watched = sbn_load(&hub->board->orders.watched);
    bool was_concerned = reporter->concerned_at == hub->sequence;
    bool concerned =
        was_concerned || unfit || has_odd_rank(hub) || now >= reporter_deadline(reporter, hub);
    bool of_interest = concerned || watched >= hub->sequence;
    bool due = watched != reporter->watched || concerned != was_concerned ||
               (reporter->outdated && (of_interest || reporter->owes_an_end));
    if (!due)
        return false;
    write_report(hub, concerned);
    *reporter = (struct reporter){.owes_an_end = of_interest,
                                  .concerned_at = concerned ? hub->sequence : 0,
                                  .watched = watched};
    return true;
}
