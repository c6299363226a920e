#include "daemon/coordinator/diagnose.h"

/* A disagreement is reported once all have posted, so that it names every side, or after this. */
#define DISAGREEMENT_TIMEOUT (100 * SBN_MILLISECOND)

enum { MOST_NAMED = 4, MOST_SIDES = 32 };

static bool is_waiting(const struct rank_progress *rank)
{
    return rank->posted && !is_gone(rank);
}

static void begin_with_rank(const struct exchange_state *exchange, int rank, sbn_status status,
                            struct sbn_error *failure)
{
    *failure = (struct sbn_error){.status = status};
    append_process(failure, rank, exchange->who[rank].pid, exchange->who[rank].host);
}

static void append_waiters(const struct exchange_state *exchange, struct sbn_error *sentence)
{
    struct rank_set waiters = {0};
    for (int rank = 0; rank < exchange->size; rank++)
        if (is_waiting(&exchange->ranks[rank]))
            rank_set_add(&waiters, rank);
    append_ranks(sentence, &waiters);
}

static void append_foreign(struct sbn_error *sentence, const struct sbn_error *foreign)
{
    if (foreign->status)
        sbn_error_append(sentence, ": %s", foreign->text);
}

static bool find_malformed(const struct exchange_state *exchange, struct sbn_error *failure)
{
    for (int rank = 0; rank < exchange->size; rank++) {
        const struct rank_progress *progress = &exchange->ranks[rank];
        if (progress->out_of_turn ||
            (progress->posted && !sbn_header_is_valid(&progress->request))) {
            begin_with_rank(exchange, rank, SBN_ERR_PROTOCOL, failure);
            sbn_error_append(failure, " posted a malformed request as exchange %" PRIu64,
                             exchange->sequence);
            return true;
        }
    }
    return false;
}

/* A rank that has not posted counts too, since it has made its bad call in place of the post. */
static bool find_rejection(const struct exchange_state *exchange, const struct agreement *agreement,
                           struct sbn_error *failure)
{
    int worst = 0;
    for (int rank = 0; rank < exchange->size; rank++)
        if (exchange->ranks[rank].rejected > exchange->ranks[worst].rejected)
            worst = rank;
    if (exchange->ranks[worst].rejected <= agreement->fewest_rejected)
        return false;
    begin_with_rank(exchange, worst, SBN_ERR_PEER, failure);
    sbn_error_append(failure, " made a bad call in place of ");
    append_request(failure, agreement->request);
    append_foreign(failure, exchange->who[worst].rejection);
    return true;
}

/* Ranks that left may only be following one that died or gave up, so those are named first. */
static int first_missing_for_good(const struct exchange_state *exchange)
{
    int leaver = -1;
    for (int rank = 0; rank < exchange->size; rank++) {
        const struct rank_progress *progress = &exchange->ranks[rank];
        if (!is_awaited(progress) || !is_gone(progress))
            continue;
        if (progress->departure != LEFT || progress->abandoned)
            return rank;
        leaver = leaver < 0 ? rank : leaver;
    }
    return leaver;
}

static bool find_departure(const struct exchange_state *exchange, const struct sbn_header *request,
                           struct sbn_error *failure)
{
    int rank = first_missing_for_good(exchange);
    if (rank < 0)
        return false;
    const struct rank_progress *progress = &exchange->ranks[rank];
    const char *what = progress->departure == LEFT ? "left" : "exited or was killed";
    what = progress->abandoned ? "gave up" : what;
    uint64_t done = exchange->sequence - 1;
    begin_with_rank(exchange, rank, SBN_ERR_PEER, failure);
    sbn_error_append(failure, " %s after %" PRIu64 " exchange%s%s, but ", what, done,
                     done == 1 ? "" : "s", progress->is_incomplete ? " and part of the next" : "");
    append_waiters(exchange, failure);
    sbn_error_append(failure, " went on to ");
    append_request(failure, request);
    if (progress->abandoned)
        append_foreign(failure, exchange->who[rank].abandonment);
    return true;
}

static bool takes_part(const struct rank_progress *rank)
{
    return rank->posted && rank->request.operation != SBN_OP_SIT_OUT;
}

static bool find_disagreement(const struct exchange_state *exchange,
                              const struct agreement *agreement, struct sbn_error *failure)
{
    if (!agreement->requests_differ)
        return false;
    sbn_error_set(failure, SBN_ERR_MISMATCH, "the ranks disagree at exchange %" PRIu64,
                  exchange->sequence);
    struct rank_set named = {0};
    for (int first = 0, sides = 0; first < exchange->size && sides < MOST_SIDES; first++) {
        const struct sbn_header *request = &exchange->ranks[first].request;
        if (rank_set_has(&named, first) || !takes_part(&exchange->ranks[first]))
            continue;
        sbn_error_append(failure, sides++ ? "; " : ": ");
        struct rank_set side = {0};
        for (int rank = first; rank < exchange->size; rank++) {
            if (takes_part(&exchange->ranks[rank]) &&
                sbn_headers_agree(request, &exchange->ranks[rank].request)) {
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
    return true;
}

static bool find_bad_count(const struct agreement *agreement, struct sbn_error *failure)
{
    if (agreement->count_overflows)
        sbn_error_set(failure, SBN_ERR_LIMIT, "the ranks' counts add up to more than 2^64 - 1 in ");
    else if (has_too_few_values(agreement->request, agreement->count))
        sbn_error_set(
            failure, SBN_ERR_TOO_FEW,
            "training needs more than one value a channel, but the whole group has one in ");
    else
        return false;
    append_request(failure, agreement->request);
    return true;
}

void describe_wait(const struct exchange_state *exchange, const struct sbn_header *request,
                   uint64_t waited_ns, struct sbn_error *sentence)
{
    append_waiters(exchange, sentence);
    sbn_error_append(sentence, " waited %g s in ", sbn_seconds(waited_ns));
    append_request(sentence, request);
    sbn_error_append(sentence, " (exchange %" PRIu64 ") for ", exchange->sequence);
    struct rank_set unnamed = {0};
    for (int rank = 0, named = 0; rank < exchange->size; rank++) {
        if (!is_awaited(&exchange->ranks[rank]))
            continue;
        if (named == MOST_NAMED) {
            rank_set_add(&unnamed, rank);
            continue;
        }
        if (named++)
            sbn_error_append(sentence, ", ");
        append_process(sentence, rank, exchange->who[rank].pid, exchange->who[rank].host);
        if (exchange->ranks[rank].is_incomplete)
            sbn_error_append(sentence, ", whose GPU has posted only part of its request");
    }
    if (rank_set_count(&unnamed)) {
        sbn_error_append(sentence, " and ");
        append_ranks(sentence, &unnamed);
    }
}

static void survey(const struct exchange_state *exchange, struct agreement *agreement,
                   struct diagnosis *diagnosis)
{
    for (int rank = 0; rank < exchange->size; rank++) {
        const struct rank_progress *progress = &exchange->ranks[rank];
        if (progress->posted)
            agreement_add(agreement, &progress->request, progress->rejected);
        if (is_awaited(progress))
            diagnosis->outcome = OUTCOME_WAIT;
        if (is_waiting(progress))
            diagnosis->waiting_since = MIN(diagnosis->waiting_since, progress->posted_at);
    }
    diagnosis->request = agreement->request;
}

struct diagnosis diagnose(const struct exchange_state *exchange, uint64_t now,
                          struct sbn_error *failure)
{
    const struct diagnosis failed = {.outcome = OUTCOME_FAIL};
    if (find_malformed(exchange, failure))
        return failed;
    struct agreement agreement = {0};
    struct diagnosis diagnosis = {OUTCOME_MERGE, NULL, SBN_NEVER, SBN_NEVER};
    survey(exchange, &agreement, &diagnosis);

    if (diagnosis.outcome == OUTCOME_MERGE && agreement.request) {
        bool fails = find_rejection(exchange, &agreement, failure) ||
                     find_disagreement(exchange, &agreement, failure) ||
                     find_bad_count(&agreement, failure);
        return fails ? failed : diagnosis;
    }
    /* Ranks may go as they please while nobody needs them. */
    if (diagnosis.waiting_since == SBN_NEVER)
        return (struct diagnosis){OUTCOME_WAIT, NULL, SBN_NEVER, SBN_NEVER};
    uint64_t compare_at = diagnosis.waiting_since + DISAGREEMENT_TIMEOUT;
    if (find_rejection(exchange, &agreement, failure) ||
        find_departure(exchange, agreement.request, failure) ||
        (now >= compare_at && find_disagreement(exchange, &agreement, failure)))
        return failed;
    if (exchange->expired_ns) {
        sbn_begin_timeout(failure);
        describe_wait(exchange, agreement.request, exchange->expired_ns, failure);
        return failed;
    }
    if (now < compare_at)
        diagnosis.deadline = compare_at;
    return diagnosis;
}
