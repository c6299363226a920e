/* The worker polls while exchanges come, yielding in case cores are short. When they stop it sleeps
 * until a rank rings or the transport stirs. A GPU cannot ring, so while one may post it only naps.
 */
#include "daemon/worker/loop.h"

#include "daemon/worker/exchange.h"
#include "daemon/worker/link.h"
#include "daemon/worker/polling.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/param.h>

struct loop {
    struct exchange exchange;
    struct polling polling;
    bool announced_sleep;
};

static void wake_up(struct loop *loop, uint64_t now)
{
    polling_note_news(&loop->polling, now);
    if (loop->announced_sleep)
        hub_announce_sleep(loop->exchange.hub, false);
    loop->announced_sleep = false;
}

static struct prospect look_ahead(const struct exchange *exchange)
{
    return (struct prospect){exchange->stage == STAGE_CROSSING ? AWAITS_NETWORK
                             : exchange->hub->posted           ? AWAITS_OTHER_POSTS
                                                               : AWAITS_FIRST_POST,
                             hub_expects_silent_posts(exchange->hub),
                             hub_has_rank_on(exchange->hub, sched_getcpu())};
}

static uint64_t yield(struct loop *loop, struct prospect prospect, uint64_t began)
{
    sched_yield();
    uint64_t now = sbn_now(), needed_for = now - began;
    /* Neither the network nor a GPU says since when it has had news. */
    if (needed_for >= SBN_LOST_SLICE && prospect.awaits != AWAITS_NETWORK && !prospect.from_a_gpu)
        needed_for = sbn_time_left(now, hub_all_wait_since(loop->exchange.hub));
    polling_note_yield(&loop->polling, now - began, needed_for, now);
    return now;
}

static void sleep_until_needed(struct loop *loop, struct prospect prospect, uint64_t now)
{
    if (!loop->announced_sleep) {
        /* A rank may have posted just before this, without ringing: look once more. */
        hub_announce_sleep(loop->exchange.hub, true);
        loop->announced_sleep = true;
        return;
    }
    const struct transport *transport = loop->exchange.transport;
    int network = transport ? transport->prepare_to_sleep() : TRANSPORT_IS_IDLE;
    if (network == TRANSPORT_HAS_WORK)
        return;
    uint64_t longest =
        sbn_time_left(reporter_deadline(&loop->exchange.reporter, loop->exchange.hub), now);
    if (prospect.from_a_gpu || network == TRANSPORT_NEEDS_NAPS)
        longest = MIN(longest, polling_nap(&loop->polling, now));
    loop->polling.slept_at = now;
    if (link_sleep(WORKER_DOORBELL, network, longest)) {
        eventfd_t rings;
        eventfd_read(WORKER_DOORBELL, &rings);
        wake_up(loop, sbn_now());
    }
}

/* Returns the time afterwards. */
static uint64_t rest(struct loop *loop, uint64_t now)
{
    struct prospect prospect = look_ahead(&loop->exchange);
    if (polling_goes_on(&loop->polling, prospect, now))
        return yield(loop, prospect, now);
    sleep_until_needed(loop, prospect, now);
    return sbn_now();
}

sbn_status loop_run(struct hub *hub, const struct transport *transport, struct sbn_error *error)
{
    static alignas(64) char room[PARTIAL_ROOM];
    struct loop loop = {.exchange = {.hub = hub, .transport = transport, .total = (void *)room}};
    uint64_t now = sbn_now();
    polling_note_news(&loop.polling, now);
    for (;;) {
        struct step_result result;
        link_echo(hub->board);
        if (exchange_step(&loop.exchange, loop.announced_sleep, now, &result, error))
            return error->status;
        if (result.has_news)
            wake_up(&loop, now);
        if (result.reported)
            link_nudge();
        now = result.replied ? sbn_now() : rest(&loop, now);
    }
}
