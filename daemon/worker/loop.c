/* An exchange: the node's ranks post, their requests are merged, the transport makes that the whole
 * group's total, and the ranks get it. One that is unfit at any point just stays where it is, for
 * the coordinator to judge.
 *
 * The worker polls while exchanges come, yielding in case cores are short. When they stop it sleeps
 * until a rank rings or the transport stirs. A GPU cannot ring, so while one may post it only naps.
 */
#include "daemon/worker/loop.h"

#include "daemon/worker/link.h"
#include "daemon/worker/reporter.h"
#include "proto/clock.h"

#include <sched.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>

#define POLL_FOR_HOSTS (1 * SBN_MILLISECOND)
#define POLL_FOR_GPUS (10 * SBN_MILLISECOND)
#define LONGEST_NAP (25 * SBN_MILLISECOND)

/* A nap is this fraction of the silence before it, so it adds under 1% to that. */
enum { NAPS_PER_SILENCE = 128 };

struct loop {
    struct hub *hub;
    const struct transport *transport;
    struct reporter reporter;
    enum { GATHERING, CROSSING, UNFIT } stage;
    struct partial *total;
    uint64_t last_news;
    bool announced_sleep;
};

static void wake_up(struct loop *loop, uint64_t now)
{
    loop->last_news = now;
    if (loop->announced_sleep)
        hub_announce_sleep(loop->hub, false);
    loop->announced_sleep = false;
}

static void reply(struct loop *loop, uint64_t now)
{
    loop->stage = hub_reply(loop->hub, loop->total) ? GATHERING : UNFIT;
    loop->reporter.outdated = true;
    wake_up(loop, now);
}

static sbn_status begin_exchange(struct loop *loop, uint64_t now, struct sbn_error *error)
{
    if (!hub_merge(loop->hub, loop->total)) {
        loop->stage = UNFIT;
        return SBN_OK;
    }
    if (!loop->transport) {
        reply(loop, now);
        return SBN_OK;
    }
    loop->stage = CROSSING;
    return loop->transport->start(loop->total, error);
}

static sbn_status drive_transport(struct loop *loop, uint64_t now, struct sbn_error *error)
{
    const struct partial *total;
    if (loop->transport->progress(&total, error))
        return error->status;
    if (total) {
        memcpy(loop->total, total, partial_size(total));
        reply(loop, now);
    }
    return SBN_OK;
}

static void rest(struct loop *loop, uint64_t now)
{
    uint64_t silence = now - loop->last_news;
    bool only_nap = silence >= POLL_FOR_HOSTS && hub_expects_silent_posts(loop->hub);
    if (silence < (only_nap ? POLL_FOR_GPUS : POLL_FOR_HOSTS)) {
        sched_yield();
        return;
    }
    if (!loop->announced_sleep) {
        /* A rank may have posted just before this, without ringing: look once more. */
        hub_announce_sleep(loop->hub, true);
        loop->announced_sleep = true;
        return;
    }
    int network = loop->transport ? loop->transport->prepare_to_sleep() : TRANSPORT_IS_IDLE;
    if (network == TRANSPORT_HAS_WORK)
        return;
    uint64_t longest = sbn_time_left(reporter_deadline(&loop->reporter, loop->hub), now);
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
    struct loop loop = {
        .hub = hub, .transport = transport, .total = (void *)room, .last_news = sbn_now()};
    for (;;) {
        uint64_t now = sbn_now(), sequence = hub->sequence;
        link_echo(hub->board);
        if (hub_observe(hub, now)) {
            loop.reporter.outdated = true;
            wake_up(&loop, now);
        }
        if (loop.stage == GATHERING && hub->posted == hub->size &&
            begin_exchange(&loop, now, error))
            return error->status;
        /* Looking at the network may take a system call, and early messages can wait. */
        if (transport && (loop.stage == CROSSING || loop.announced_sleep) &&
            drive_transport(&loop, now, error))
            return error->status;
        /* After a reply, what the hub knows is of the last exchange until it has looked again. */
        if (hub->sequence != sequence)
            continue;
        if (reporter_update(&loop.reporter, hub, loop.stage == UNFIT, now))
            link_nudge();
        rest(&loop, now);
    }
}
