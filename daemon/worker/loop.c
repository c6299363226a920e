/* The worker polls while exchanges come, yielding in case cores are short. When they stop it sleeps
 * until a rank rings or the transport stirs. A GPU cannot ring, so while one may post it only naps.
 *
 * A poller counts as busy. The scheduler may then pack two data loaders on one core to leave it
 * another, and a yield can cost it a whole time slice. So it hardly polls while others want its
 * core, and it rests now and then to let them come. */
#include "daemon/worker/loop.h"

#include "daemon/worker/exchange.h"
#include "daemon/worker/link.h"
#include "proto/clock.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/param.h>

#define POLL_FOR_HOSTS (1 * SBN_MILLISECOND)
#define POLL_FOR_GPUS (10 * SBN_MILLISECOND)
#define POLL_WHEN_CROWDED (30 * SBN_MILLISECOND / 1000)
#define LONGEST_NAP (25 * SBN_MILLISECOND)

/* A yield that lasts this long has met someone who computes. */
#define LONG_YIELD (SBN_MILLISECOND / 5)
#define CROWDED_FOR (20 * SBN_MILLISECOND)
#define REST_EVERY (10 * SBN_MILLISECOND)

/* A nap is this fraction of the silence before it, so it adds under 1% to that. */
enum { NAPS_PER_SILENCE = 128 };

struct loop {
    struct exchange exchange;
    uint64_t last_news, rested_at, crowded_until;
    uint64_t yielded_at; /* 0 unless the last turn ended so */
    bool announced_sleep;
};

static void wake_up(struct loop *loop, uint64_t now)
{
    loop->last_news = now;
    if (loop->announced_sleep)
        hub_announce_sleep(loop->exchange.hub, false);
    loop->announced_sleep = false;
}

static uint64_t how_long_to_poll(const struct loop *loop, bool only_nap, uint64_t now)
{
    if (loop->exchange.stage == STAGE_CROSSING)
        return only_nap ? POLL_FOR_GPUS : POLL_FOR_HOSTS;
    if (now < loop->crowded_until)
        return POLL_WHEN_CROWDED;
    if (now >= loop->rested_at + REST_EVERY)
        return LONG_YIELD;
    return only_nap ? POLL_FOR_GPUS : POLL_FOR_HOSTS;
}

static void rest(struct loop *loop, uint64_t now)
{
    uint64_t silence = now - loop->last_news;
    bool only_nap = silence >= POLL_WHEN_CROWDED && hub_expects_silent_posts(loop->exchange.hub);
    if (silence < how_long_to_poll(loop, only_nap, now)) {
        loop->yielded_at = now;
        sched_yield();
        return;
    }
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
    if (only_nap || network == TRANSPORT_NEEDS_NAPS)
        longest =
            MIN(longest, MIN(MAX(silence / NAPS_PER_SILENCE, POLL_WHEN_CROWDED), LONGEST_NAP));
    loop->rested_at = now;
    if (link_sleep(WORKER_DOORBELL, network, longest)) {
        eventfd_t rings;
        eventfd_read(WORKER_DOORBELL, &rings);
        wake_up(loop, sbn_now());
    }
}

sbn_status loop_run(struct hub *hub, const struct transport *transport, struct sbn_error *error)
{
    static alignas(64) char room[PARTIAL_ROOM];
    struct loop loop = {{.hub = hub, .transport = transport, .total = (void *)room},
                        .last_news = sbn_now()};
    for (;;) {
        uint64_t now = sbn_now();
        if (loop.yielded_at && now - loop.yielded_at > LONG_YIELD)
            loop.crowded_until = now + CROWDED_FOR;
        loop.yielded_at = 0;
        struct step_result result;
        link_echo(hub->board);
        if (exchange_step(&loop.exchange, loop.announced_sleep, now, &result, error))
            return error->status;
        if (result.has_news)
            wake_up(&loop, now);
        if (result.reported)
            link_nudge();
        if (!result.replied)
            rest(&loop, now);
    }
}
