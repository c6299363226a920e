/* The worker polls while exchanges come. When they stop it sleeps until a rank rings or the
 * transport has work. A GPU cannot ring, and some networks raise no events, so while it waits for
 * either it only naps. polling.h decides. */
#include "daemon/worker/loop.h"

#include "daemon/worker/affinity.h"
#include "daemon/worker/control.h"
#include "daemon/worker/exchange.h"
#include "daemon/worker/polling.h"

#include <sched.h>
#include <sys/eventfd.h>

struct loop {
    struct exchange exchange;
    struct polling polling;
};

static void wake_up(struct loop *loop, uint64_t now)
{
    polling_note_news(&loop->polling, now);
    if (loop->exchange.local->audience != NO_RANK)
        local_ranks_announce_sleep(loop->exchange.local, NO_RANK);
}

static struct wait_state find_wait_state(const struct exchange *exchange, int neighbour)
{
    return (struct wait_state){exchange->stage == STAGE_ALLREDUCE ? AWAITS_NETWORK
                               : exchange->local->posted          ? AWAITS_OTHER_POSTS
                                                                  : AWAITS_FIRST_POST,
                               local_ranks_may_post_silently(exchange->local),
                               neighbour != NO_RANK};
}

static uint64_t yield(struct loop *loop, struct wait_state wait, uint64_t began)
{
    sched_yield();
    uint64_t now = sbn_now(), needed_for = now - began;
    /* The network does not say since when it has had news. */
    if (needed_for >= SBN_LOST_SLICE && wait.awaits != AWAITS_NETWORK)
        needed_for = sbn_time_left(now, local_ranks_all_wait_since(loop->exchange.local));
    polling_note_yield(&loop->polling, now - began, needed_for, now);
    return now;
}

/* Returns whether it slept. */
static bool sleep_until_needed(struct loop *loop, int audience, uint64_t longest, uint64_t now)
{
    if (loop->exchange.local->audience != audience) {
        /* A rank may have posted just before this, without ringing: look once more. */
        local_ranks_announce_sleep(loop->exchange.local, audience);
        return false;
    }
    const struct transport *transport = loop->exchange.transport;
    int network = transport ? transport->prepare_to_sleep() : TRANSPORT_HAS_NO_EVENTS;
    if (network == TRANSPORT_HAS_WORK)
        return false;
    uint64_t deadline = reporter_deadline(&loop->exchange.reporter, loop->exchange.local);
    longest = MIN(longest, sbn_time_left(deadline, now));
    if (loop->exchange.stage == STAGE_ALLREDUCE && audience == ALL_RANKS)
        longest = MIN(longest, sbn_nap(now - loop->polling.last_news));
    loop->polling.slept_at = now;
    if (control_sleep(WORKER_DOORBELL, network, longest)) {
        eventfd_t rings;
        eventfd_read(WORKER_DOORBELL, &rings);
        wake_up(loop, sbn_now());
    }
    return true;
}

static uint64_t wait_for_gpus(struct loop *loop, struct wait_state wait, uint64_t began)
{
    struct polling *polling = &loop->polling;
    affinity_prefer(polling_needs_room(polling, began) ? 0 : loop->exchange.local->gpu_numa_nodes);
    uint64_t longest = polling_sleep(polling, wait, began);
    bool slept = longest > 0 && sleep_until_needed(loop, ALL_RANKS, longest, began);
    uint64_t now = sbn_now();
    if (slept)
        polling_note_waking(polling, now);
    else
        polling_note_spin(polling, now - began, now);
    return now;
}

/* Returns the time afterwards. */
static uint64_t wait_once(struct loop *loop, uint64_t now)
{
    int neighbour = local_ranks_working_on(loop->exchange.local, sched_getcpu());
    struct wait_state wait = find_wait_state(&loop->exchange, neighbour);
    if (wait.from_a_gpu || loop->exchange.local->serves_gpus)
        return wait_for_gpus(loop, wait, now);
    if (polling_goes_on(&loop->polling, wait, now))
        return yield(loop, wait, now);
    /* If the neighbour works after its post, the others' posts must not wait for its ring. */
    bool is_needed = neighbour != NO_RANK && (wait.awaits == AWAITS_NETWORK ||
                                              !loop->exchange.local->ranks[neighbour].posted);
    uint64_t for_one = is_needed ? polling_sleep_for_one(&loop->polling, wait, now) : 0;
    sleep_until_needed(loop, for_one ? neighbour : ALL_RANKS, for_one ? for_one : SBN_NEVER, now);
    return sbn_now();
}

/* Returns the time afterwards. */
static uint64_t note_reply(struct loop *loop)
{
    const struct local_ranks *local = loop->exchange.local;
    uint64_t now = sbn_now();
    if (local->serves_gpus)
        polling_note_reply(&loop->polling, layer_hash_of(&local->ranks[0].request), now);
    return now;
}

sbn_status loop_run(struct local_ranks *local, const struct transport *transport,
                    struct sbn_error *error)
{
    static alignas(64) char room[PARTIAL_ROOM];
    struct loop loop = {
        .exchange = {.local = local, .transport = transport, .total = (void *)room}};
    uint64_t now = sbn_now();
    wake_up(&loop, now);
    for (;;) {
        struct step_result result;
        control_echo(local->control);
        if (exchange_step(&loop.exchange, local->audience != NO_RANK, now, &result, error))
            return error->status;
        if (result.has_news)
            wake_up(&loop, now);
        if (result.gathered && local->serves_gpus)
            polling_note_all_posted(&loop.polling, now);
        if (result.reported)
            control_notify();
        now = result.replied ? note_reply(&loop) : wait_once(&loop, now);
    }
}
