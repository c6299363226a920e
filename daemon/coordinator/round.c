#include "daemon/coordinator/round.h"

#include "daemon/common/wording.h"
#include "proto/merge.h"

#include <inttypes.h>
#include <sys/param.h>

/* A disagreement is reported once all have posted, so that it names every side, or after this. */
#define DISAGREEMENT_PATIENCE (100 * SBN_MILLISECOND)

enum { MOST_NAMED = 4, MOST_SIDES = 32 };

static bool is_waiting(const struct attendance *rank)
{
    return rank->posted && !is_gone(rank);
}

static void begin_with_rank(const struct round *round, int rank, sbn_status status,
                            struct sbn_error *failure)
{
    *failure = (struct sbn_error){.status = status};
    append_process(failure, rank, round->who[rank].pid, round->who[rank].host);
}

static void append_waiters(const struct round *round, struct sbn_error *sentence)
{
    struct rank_set waiters = {0};
    for (int rank = 0; rank < round->size; rank++)
        if (is_waiting(&round->ranks[rank]))
            rank_set_add(&waiters, rank);
    append_ranks(sentence, &waiters);
}

static void append_foreign(struct sbn_error *sentence, const struct sbn_error *foreign)
{
    if (foreign->status)
        sbn_error_append(sentence, ": %s", foreign->text);
}

static bool find_malformed(const struct round *round, struct sbn_error *failure)
{
    for (int rank = 0; rank < round->size; rank++) {
        const struct attendance *at = &round->ranks[rank];
        if (at->out_of_turn || (at->posted && !sbn_header_is_valid(&at->request))) {
            begin_with_rank(round, rank, SBN_ERR_PROTOCOL, failure);
            sbn_error_append(failure, " posted a malformed request as exchange %" PRIu64,
                             round->sequence);
            return true;
        }
    }
    return false;
}

/* A call that every rank had rejected never happened. One that only some had is a failure. */
static bool find_rejection(const struct round *round, const struct sbn_header *request,
                           struct sbn_error *failure)
{
    uint64_t fewest = UINT64_MAX;
    int worst = 0;
    for (int rank = 0; rank < round->size; rank++) {
        const struct attendance *at = &round->ranks[rank];
        if (at->posted)
            fewest = MIN(fewest, at->rejected);
        if (at->rejected > round->ranks[worst].rejected)
            worst = rank;
    }
    if (round->ranks[worst].rejected <= fewest)
        return false;
    begin_with_rank(round, worst, SBN_ERR_PEER, failure);
    sbn_error_append(failure, " made a bad call in place of ");
    append_request(failure, request);
    append_foreign(failure, round->who[worst].rejection);
    return true;
}

/* Ranks that left may only be following one that died or gave up, so those are named first. */
static int first_missing_for_good(const struct round *round)
{
    int leaver = -1;
    for (int rank = 0; rank < round->size; rank++) {
        const struct attendance *at = &round->ranks[rank];
        if (at->posted || !is_gone(at))
            continue;
        if (at->departure != LEFT || at->abandoned || at->gpu_timed_out)
            return rank;
        leaver = leaver < 0 ? rank : leaver;
    }
    return leaver;
}

static bool find_departure(const struct round *round, const struct sbn_header *request,
                           struct sbn_error *failure)
{
    int rank = first_missing_for_good(round);
    if (rank < 0)
        return false;
    const struct attendance *at = &round->ranks[rank];
    const char *deed = at->departure == LEFT ? "left" : "exited or was killed";
    if (at->abandoned || at->gpu_timed_out)
        deed = at->abandoned ? "gave up" : "timed out on its GPU";
    uint64_t done = round->sequence - 1;
    begin_with_rank(round, rank, SBN_ERR_PEER, failure);
    sbn_error_append(failure, " %s after %" PRIu64 " exchange%s, but ", deed, done,
                     done == 1 ? "" : "s");
    append_waiters(round, failure);
    sbn_error_append(failure, " went on to ");
    append_request(failure, request);
    if (at->abandoned)
        append_foreign(failure, round->who[rank].abandonment);
    return true;
}

static bool takes_part(const struct attendance *rank)
{
    return rank->posted && rank->request.operation != SBN_OP_SIT_OUT;
}

static void describe_disagreement(const struct round *round, struct sbn_error *failure)
{
    sbn_error_set(failure, SBN_ERR_MISMATCH, "the ranks disagree at exchange %" PRIu64,
                  round->sequence);
    struct rank_set named = {0};
    for (int first = 0, sides = 0; first < round->size && sides < MOST_SIDES; first++) {
        const struct sbn_header *request = &round->ranks[first].request;
        if (rank_set_has(&named, first) || !takes_part(&round->ranks[first]))
            continue;
        sbn_error_append(failure, sides++ ? "; " : ": ");
        struct rank_set side = {0};
        for (int rank = first; rank < round->size; rank++) {
            if (takes_part(&round->ranks[rank]) &&
                sbn_headers_agree(request, &round->ranks[rank].request)) {
                rank_set_add(&side, rank);
                rank_set_add(&named, rank);
            }
        }
        append_ranks(failure, &side);
        sbn_error_append(failure, " asked for ");
        append_request(failure, request);
        sbn_error_append(failure, " (%u channels", request->channels);
        /* An eps that was once a float differs only in far digits, which must show. */
        if (request->operation == SBN_OP_MOMENTS)
            sbn_error_append(failure, ", eps %.15g", request->eps);
        sbn_error_append(failure, ")");
    }
}

static bool find_disagreement(const struct round *round, const struct sbn_header *request,
                              struct sbn_error *failure)
{
    for (int rank = 0; rank < round->size; rank++) {
        if (round->ranks[rank].posted && !sbn_headers_agree(request, &round->ranks[rank].request)) {
            describe_disagreement(round, failure);
            return true;
        }
    }
    return false;
}

static bool find_bad_count(const struct round *round, const struct sbn_header *request,
                           struct sbn_error *failure)
{
    uint64_t total = 0;
    bool overflows = false;
    for (int rank = 0; rank < round->size; rank++)
        overflows |= __builtin_add_overflow(total, round->ranks[rank].request.count, &total);
    if (overflows)
        sbn_error_set(failure, SBN_ERR_LIMIT, "the ranks' counts add up to more than 2^64 - 1 in ");
    else if (total == 1 && request->operation == SBN_OP_MOMENTS)
        sbn_error_set(
            failure, SBN_ERR_TOO_FEW,
            "training needs more than one value a channel, but the whole group has one in ");
    else
        return false;
    append_request(failure, request);
    return true;
}

void round_describe_wait(const struct round *round, const struct sbn_header *request,
                         uint64_t waited_ns, struct sbn_error *sentence)
{
    append_waiters(round, sentence);
    sbn_error_append(sentence, " waited %g s in ", sbn_seconds(waited_ns));
    append_request(sentence, request);
    sbn_error_append(sentence, " (exchange %" PRIu64 ") for ", round->sequence);
    struct rank_set unnamed = {0};
    for (int rank = 0, named = 0; rank < round->size; rank++) {
        if (round->ranks[rank].posted)
            continue;
        if (named == MOST_NAMED) {
            rank_set_add(&unnamed, rank);
            continue;
        }
        if (named++)
            sbn_error_append(sentence, ", ");
        append_process(sentence, rank, round->who[rank].pid, round->who[rank].host);
    }
    if (rank_set_count(&unnamed)) {
        sbn_error_append(sentence, " and ");
        append_ranks(sentence, &unnamed);
    }
}

/* Returns the waiting rank whose timeout runs out first, or NULL if none waits. */
static const struct entrant *survey(const struct round *round, struct judgement *judgement)
{
    const struct entrant *most_pressed = NULL;
    for (int rank = 0; rank < round->size; rank++) {
        const struct attendance *at = &round->ranks[rank];
        if (!at->posted)
            judgement->verdict = VERDICT_WAIT;
        else if (!judgement->request || judgement->request->operation == SBN_OP_SIT_OUT)
            judgement->request = &at->request;
        if (!is_waiting(at))
            continue;
        judgement->waiting_since = MIN(judgement->waiting_since, at->posted_at);
        if (at->posted_at + round->who[rank].timeout_ns < judgement->judge_again_at) {
            judgement->judge_again_at = at->posted_at + round->who[rank].timeout_ns;
            most_pressed = &round->who[rank];
        }
    }
    return most_pressed;
}

struct judgement round_judge(const struct round *round, uint64_t now, struct sbn_error *failure)
{
    const struct judgement failed = {.verdict = VERDICT_FAIL};
    if (find_malformed(round, failure))
        return failed;
    struct judgement judgement = {VERDICT_MERGE, NULL, SBN_NEVER, SBN_NEVER};
    const struct entrant *most_pressed = survey(round, &judgement);
    const struct sbn_header *request = judgement.request;

    if (judgement.verdict == VERDICT_MERGE) {
        bool fails = find_rejection(round, request, failure) ||
                     find_disagreement(round, request, failure) ||
                     find_bad_count(round, request, failure);
        return fails ? failed : judgement;
    }
    /* Ranks may go as they please while nobody needs them. */
    if (!most_pressed)
        return (struct judgement){VERDICT_WAIT, NULL, SBN_NEVER, SBN_NEVER};
    if (find_rejection(round, request, failure) || find_departure(round, request, failure))
        return failed;

    uint64_t compare_at = judgement.waiting_since + DISAGREEMENT_PATIENCE;
    if (now >= compare_at && find_disagreement(round, request, failure))
        return failed;
    if (now >= judgement.judge_again_at) {
        sbn_error_set(failure, SBN_ERR_TIMEOUT, "timed out: ");
        round_describe_wait(round, request, most_pressed->timeout_ns, failure);
        return failed;
    }
    if (now < compare_at)
        judgement.judge_again_at = MIN(judgement.judge_again_at, compare_at);
    return judgement;
}
