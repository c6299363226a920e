#include "daemon/worker/reporter.h"

#define LONG_WAIT (100 * SBN_MILLISECOND)

uint64_t reporter_deadline(const struct reporter *reporter, const struct local_ranks *local)
{
    uint64_t deadline = SBN_NEVER;
    if (local->posted == 0 || reporter->diagnosed_sequence == local->sequence)
        return deadline;
    for (int rank = 0; rank < local->size; rank++)
        if (local->ranks[rank].posted)
            deadline = MIN(deadline, local->ranks[rank].posted_at + LONG_WAIT);
    return deadline;
}

static bool has_odd_rank(const struct local_ranks *local)
{
    for (int rank = 0; rank < local->size; rank++) {
        const struct rank_progress *at = &local->ranks[rank];
        if (is_gone(at) || at->out_of_turn || at->rejected > local->rejected)
            return true;
    }
    return false;
}

static void copy_explanations(struct exchange_report *report, const struct local_ranks *local)
{
    int most_rejected = 0, quitter = -1;
    for (int rank = 0; rank < local->size; rank++) {
        const struct rank_progress *at = &local->ranks[rank];
        if (at->rejected > local->ranks[most_rejected].rejected)
            most_rejected = rank;
        if (quitter < 0 && at->abandoned && is_awaited(at))
            quitter = rank;
    }
    static const struct sbn_error none;
    report->rejection =
        local->ranks[most_rejected].rejected ? local->segments[most_rejected]->rejection : none;
    report->abandonment = quitter >= 0 ? local->segments[quitter]->abandonment : none;
}

static void write_report(const struct local_ranks *local, bool needs_diagnosis)
{
    struct worker_control *control = local->control;
    struct exchange_report *report = &control->worker.report;
    /* The daemon must see the odd version before any of the new contents. */
    sbn_store_seq_cst(&control->worker.report_version, control->worker.report_version + 1);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    report->sequence = local->sequence;
    report->needs_diagnosis = needs_diagnosis;
    report->count = local->size;
    memcpy(report->ranks, local->ranks, local->size * sizeof *local->ranks);
    copy_explanations(report, local);
    sbn_store_release(&control->worker.report_version, control->worker.report_version + 1);
}

bool reporter_update(struct reporter *reporter, const struct local_ranks *local, bool is_invalid,
                     uint64_t now)
{
    uint64_t watched = sbn_load_seq_cst(&local->control->commands.watched);
    bool needed_diagnosis = reporter->diagnosed_sequence == local->sequence;
    bool needs_diagnosis = needed_diagnosis || is_invalid || has_odd_rank(local) ||
                           now >= reporter_deadline(reporter, local);
    bool of_interest = needs_diagnosis || watched >= local->sequence;
    bool due = watched != reporter->watched || needs_diagnosis != needed_diagnosis ||
               (reporter->outdated && (of_interest || reporter->owes_final_report));
    if (!due)
        return false;
    write_report(local, needs_diagnosis);
    *reporter = (struct reporter){.owes_final_report = of_interest,
                                  .diagnosed_sequence = needs_diagnosis ? local->sequence : 0,
                                  .watched = watched};
    return true;
}
