#include "daemon/worker/exchange.h"

#include "daemon/worker/payloads.h"
#include "daemon/worker/stats.h"

static void reply(struct exchange *exchange, struct step_result *result)
{
    struct partial *total = exchange->total;
    if (total->is_mismatched || has_too_few_values(&total->header, total->header.count)) {
        exchange->stage = STAGE_INVALID;
        return;
    }
    /* The worker has one thread. */
    static alignas(64) uint64_t words[2 * SBN_MAX_CHANNELS];
    struct local_ranks *local = exchange->local;
    bool is_finite = true;
    if (local->in_words > 0)
        is_finite = sbn_merge_encode(&total->header, total->payload, words);
    /* A GPU that posts words takes the square roots itself. */
    if (local->in_words < local->size)
        is_finite = sbn_merge_finish(&total->header, total->payload);
    if (!is_finite)
        result->reported = stats_count_non_finite(local, total->header.operation);
    local_ranks_reply(local, total, words);
    exchange->untimed = result->replied = true;
    exchange->stage = STAGE_GATHERING;
}

static sbn_status gather(struct exchange *exchange, struct step_result *result,
                         struct sbn_error *error)
{
    struct local_ranks *local = exchange->local;
    const int incomplete = local->incomplete;
    const bool is_merged = payloads_merge(local, exchange->total);
    payloads_read_ahead(local);
    result->has_news |= local->incomplete < incomplete;
    result->gathered = local->posted == local->size && local->incomplete == 0;
    if (!result->gathered)
        return SBN_OK;
    if (!is_merged) {
        exchange->stage = STAGE_INVALID;
        return SBN_OK;
    }
    if (!exchange->transport) {
        reply(exchange, result);
        return SBN_OK;
    }
    exchange->stage = STAGE_ALLREDUCE;
    return exchange->transport->start(exchange->total, error);
}

static sbn_status drive_transport(struct exchange *exchange, struct step_result *result,
                                  struct sbn_error *error)
{
    const struct partial *total;
    if (exchange->transport->progress(&total, error))
        return error->status;
    if (total) {
        memcpy(exchange->total, total, partial_size(total));
        reply(exchange, result);
    }
    return SBN_OK;
}

sbn_status exchange_step(struct exchange *exchange, bool listens, uint64_t now,
                         struct step_result *result, struct sbn_error *error)
{
    struct local_ranks *local = exchange->local;
    if (exchange->untimed)
        stats_count_times(local, now);
    exchange->untimed = false;
    *result = (struct step_result){.has_news = local_ranks_observe(local, now)};
    if (exchange->stage == STAGE_GATHERING && local->posted > 0 && gather(exchange, result, error))
        return error->status;
    if (exchange->transport && (exchange->stage == STAGE_ALLREDUCE || listens) &&
        drive_transport(exchange, result, error))
        return error->status;
    result->has_news |= result->replied;
    exchange->reporter.outdated |= result->has_news;
    /* After a reply, the ranks' states are of the last exchange until they are observed again. */
    if (!result->replied)
        result->reported |=
            reporter_update(&exchange->reporter, local, exchange->stage == STAGE_INVALID, now);
    return SBN_OK;
}
