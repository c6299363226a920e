/* The worker polls while exchanges come, yielding in case cores are short. When they stop it sleeps
 * until a rank rings or the transport stirs. A GPU cannot ring, so while one may post it only naps.
 */
#include "daemon/worker/loop.h"

#include "daemon/worker/exchange.h"
#include "daemon/worker/link.h"
#include "proto/clock.h"

#include <sched.h>

#include <sys/eventfd.h>
#include <sys/param.h>

#define POLL_FOR_HOSTS (1 * SBN_MILLISECOND)
#define POLL_FOR_GPUS (10 * SBN_MILLISECOND)
#define LONGEST_NAP (25 * SBN_MILLISECOND)

/* A nap is this fraction of the silence before it, so it adds under 1% to that. */
enum { NAPS_PER_SILENCE = 128 };

struct loop {
    struct exchange exchange;
    uint64_t last_news;
    bool announced_sleep;
};

static void wake_up(struct loop *loop, uint64_t now)
{
    loop->last_news = now;
    if (loop->announced_sleep)
        hub_announce_sleep(loop->exchange.hub, false);
    loop->announced_sleep = false;
}

static void rest(struct loop *loop, uint64_t now)
{
    uint64_t silence = now - loop->last_news;
    bool only_nap = silence >= POLL_FOR_HOSTS && hub_expects_silent_posts(loop->exchange.hub);
    if (silence < (only_nap ? POLL_FOR_GPUS : POLL_FOR_HOSTS)) {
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
        longest = MIN(longest, MIN(silence / NAPS_PER_SILENCE, LONGEST_NAP));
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
