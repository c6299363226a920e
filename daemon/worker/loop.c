/* The worker polls while exchanges come. When they stop it sleeps until a rank rings or the
 * transport stirs. A GPU cannot ring, so while one may post it only naps. polling.h and
 * gpu_polling.h decide. */
#include "daemon/worker/loop.h"

#include "daemon/worker/affinity.h"
#include "daemon/worker/exchange.h"
#include "daemon/worker/gpu_polling.h"
#include "daemon/worker/link.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/param.h>

struct loop {
    struct exchange exchange;
    struct polling polling;
    struct gpu_polling gpu_polling;
    bool announced_sleep;
};

static void wake_up(struct loop *loop, uint64_t now)
{
    polling_note_news(&loop->polling, now);
    loop->gpu_polling.last_news = now;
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
    /* The network does not say since when it has had news. */
    if (needed_for >= SBN_LOST_SLICE && prospect.awaits != AWAITS_NETWORK)
        needed_for = sbn_time_left(now, hub_all_wait_since(loop->exchange.hub));
    polling_note_yield(&loop->polling, now - began, needed_for, now);
    return now;
}

/* Returns whether it slept. */
static bool sleep_until_needed(struct loop *loop, uint64_t longest, uint64_t now)
{
    if (!loop->announced_sleep) {
        /* A rank may have posted just before this, without ringing: look once more. */
        hub_announce_sleep(loop->exchange.hub, true);
        loop->announced_sleep = true;
        return false;
    }
    const struct transport *transport = loop->exchange.transport;
    int network = transport ? transport->prepare_to_sleep() : TRANSPORT_IS_IDLE;
    if (network == TRANSPORT_HAS_WORK)
        return false;
    uint64_t deadline = reporter_deadline(&loop->exchange.reporter, loop->exchange.hub);
    longest = MIN(longest, sbn_time_left(deadline, now));
    if (network == TRANSPORT_NEEDS_NAPS)
        longest = MIN(longest, polling_nap(now - loop->polling.last_news));
    loop->polling.slept_at = now;
    if (link_sleep(WORKER_DOORBELL, network, longest)) {
        eventfd_t rings;
        eventfd_read(WORKER_DOORBELL, &rings);
        wake_up(loop, sbn_now());
    }
    return true;
}

static uint64_t rest_for_gpus(struct loop *loop, struct prospect prospect, uint64_t began)
{
    struct gpu_polling *polling = &loop->gpu_polling;
    affinity_prefer(gpu_polling_needs_room(polling, began) ? 0
                                                           : loop->exchange.hub->gpu_numa_nodes);
    uint64_t longest = gpu_polling_sleep(polling, prospect, began);
    bool slept = longest > 0 && sleep_until_needed(loop, longest, began);
    uint64_t now = sbn_now();
    if (slept)
        gpu_polling_note_waking(polling, now);
    else
        gpu_polling_note_spin(polling, now - began, now);
    return now;
}

/* Returns the time afterwards. */
static uint64_t rest(struct loop *loop, uint64_t now)
{
    struct prospect prospect = look_ahead(&loop->exchange);
    if (prospect.from_a_gpu || loop->exchange.hub->serves_gpus)
        return rest_for_gpus(loop, prospect, now);
    if (polling_goes_on(&loop->polling, prospect, now))
        return yield(loop, prospect, now);
    sleep_until_needed(loop, SBN_NEVER, now);
    return sbn_now();
}

/* Returns the time afterwards. */
static uint64_t note_reply(struct loop *loop)
{
    const struct hub *hub = loop->exchange.hub;
    uint64_t now = sbn_now();
    if (hub->serves_gpus)
        gpu_polling_note_reply(&loop->gpu_polling, hub_layer_hash(&hub->ranks[0].request), now);
    return now;
}

sbn_status loop_run(struct hub *hub, const struct transport *transport, struct sbn_error *error)
{
    static alignas(64) char room[PARTIAL_ROOM];
    struct loop loop = {.exchange = {.hub = hub, .transport = transport, .total = (void *)room}};
    uint64_t now = sbn_now();
    wake_up(&loop, now);
    for (;;) {
        struct step_result result;
        link_echo(hub->board);
        if (exchange_step(&loop.exchange, loop.announced_sleep, now, &result, error))
            return error->status;
        if (result.has_news)
            wake_up(&loop, now);
        if (result.gathered && hub->serves_gpus)
            gpu_polling_note_all_posted(&loop.gpu_polling, now);
        if (result.reported)
            link_nudge();
        now = result.replied ? note_reply(&loop) : rest(&loop, now);
    }
}
