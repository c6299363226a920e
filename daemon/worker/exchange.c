#include "daemon/worker/exchange.h"

#include "daemon/worker/tally.h"

static void reply(struct exchange *exchange, struct step_result *result)
{
    result->reported = tally_values(exchange->hub, exchange->total);
    exchange->untimed = result->replied = hub_reply(exchange->hub, exchange->total);
    exchange->stage = result->replied ? STAGE_GATHERING : STAGE_UNFIT;
}

static sbn_status begin(struct exchange *exchange, struct step_result *result,
                        struct sbn_error *error)
{
    if (!hub_merge(exchange->hub, exchange->total)) {
        exchange->stage = STAGE_UNFIT;
        return SBN_OK;
    }
    if (!exchange->transport) {
        reply(exchange, result);
        return SBN_OK;
    }
    exchange->stage = STAGE_CROSSING;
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
    struct hub *hub = exchange->hub;
    if (exchange->untimed)
        tally_times(hub, now);
    exchange->untimed = false;
    *result = (struct step_result){.has_news = hub_observe(hub, now)};
    result->gathered = exchange->stage == STAGE_GATHERING && hub->posted == hub->size;
    if (result->gathered && begin(exchange, result, error))
        return error->status;
    if (exchange->transport && (exchange->stage == STAGE_CROSSING || listens) &&
        drive_transport(exchange, result, error))
        return error->status;
    result->has_news |= result->replied;
    exchange->reporter.outdated |= result->has_news;
    /* After a reply, what the hub knows is of the last exchange until it has looked again. */
    if (!result->replied)
        result->reported |=
            reporter_update(&exchange->reporter, hub, exchange->stage == STAGE_UNFIT, now);
    return SBN_OK;
}
