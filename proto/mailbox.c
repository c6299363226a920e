#include "proto/mailbox.h"

#include "proto/util/atomic.h"
#include "proto/util/clock.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

static void ring_if_asleep(const struct sbn_segment *segment, int doorbell)
{
    if (sbn_load_seq_cst(&segment->worker.sleeps))
        eventfd_write(doorbell, 1);
}

void sbn_wake_rank(struct sbn_segment *segment)
{
    if (!sbn_load_seq_cst(&segment->rank.sleeps))
        return;
    __atomic_fetch_add(&segment->wakeups, 1, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, &segment->wakeups, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void sbn_leave_hints(struct sbn_segment *segment, bool waits)
{
    sbn_store_release(&segment->rank.waits_since, waits ? sbn_now() : SBN_NEVER);
    sbn_store_release(&segment->rank.cpu, sched_getcpu());
}

void sbn_post(struct sbn_segment *segment, uint64_t sequence, int doorbell)
{
    sbn_store_release(&sbn_request_slot(segment, sequence)->sequence, sequence);
    /* The worker must see the request before the number. */
    sbn_store_seq_cst(&segment->rank.posted, sequence);
    ring_if_asleep(segment, doorbell);
}

void sbn_expect_post(struct sbn_segment *segment, uint64_t sequence, int doorbell)
{
    /* While an earlier post is outstanding the worker only naps, so it needs no ring. If that post
     * has just been served, the worker looks at `enqueued` afterwards and sees this store. */
    uint64_t earlier = segment->rank.enqueued;
    sbn_store_seq_cst(&segment->rank.enqueued, sequence);
    if (earlier <= sbn_load_seq_cst(&segment->worker.replied))
        ring_if_asleep(segment, doorbell);
}

void sbn_expect_replays(struct sbn_segment *segment, int doorbell)
{
    sbn_store_seq_cst(&segment->rank.captured, 1);
    ring_if_asleep(segment, doorbell);
}

void sbn_reject(struct sbn_segment *segment, const struct sbn_error *why, int doorbell)
{
    segment->rejection = *why;
    sbn_store_seq_cst(&segment->rank.rejected, segment->rank.rejected + 1);
    ring_if_asleep(segment, doorbell);
}

void sbn_abandon(struct sbn_segment *segment, const struct sbn_error *why, int doorbell)
{
    segment->abandonment = *why;
    sbn_store_seq_cst(&segment->rank.abandoned, 1);
    ring_if_asleep(segment, doorbell);
    sbn_wake_rank(segment);
}

bool sbn_is_broken(const struct sbn_segment *segment)
{
    return sbn_load_seq_cst(&segment->rank.abandoned);
}

static bool has_reply(const struct sbn_segment *segment, uint64_t sequence)
{
    return sbn_load_seq_cst(&segment->worker.replied) == sequence;
}

void sbn_end_work(struct sbn_segment *segment, uint64_t sequence, int doorbell)
{
    if (segment->rank.waits_since != SBN_NEVER)
        return;
    sbn_store_seq_cst(&segment->rank.waits_since, sbn_now());
    if (!has_reply(segment, sequence))
        ring_if_asleep(segment, doorbell);
}

static void sleep_for_news(struct sbn_segment *segment, uint64_t sequence, uint64_t longest)
{
    /* Read first: a wake-up after this makes the futex return at once. */
    uint32_t wakeups = sbn_load_seq_cst(&segment->wakeups);
    sbn_store_seq_cst(&segment->rank.sleeps, 1);
    if (!has_reply(segment, sequence) && !sbn_is_broken(segment)) {
        struct timespec span = sbn_timespec(sbn_earlier(longest, 3600 * SBN_SECOND));
        syscall(SYS_futex, &segment->wakeups, FUTEX_WAIT, wakeups, &span, NULL, 0);
    }
    sbn_store_release(&segment->rank.sleeps, 0);
}

bool sbn_poll_for_reply(struct sbn_segment *segment, uint64_t sequence,
                        struct sbn_rank_polling *polling)
{
    if (!sbn_rank_begins_polling(polling))
        return false;
    uint64_t began = sbn_now(), now = began;
    while (!has_reply(segment, sequence))
        if (sbn_is_broken(segment) || !sbn_rank_yields(polling, began, &now))
            return false;
    return true;
}

bool sbn_await_reply(struct sbn_segment *segment, uint64_t sequence, uint64_t deadline)
{
    while (!has_reply(segment, sequence)) {
        uint64_t now = sbn_now();
        /* The reply may have come between the two looks. */
        if (sbn_is_broken(segment) || now >= deadline)
            return has_reply(segment, sequence);
        sleep_for_news(segment, sequence, deadline - now);
    }
    return true;
}

void sbn_publish_reply(struct sbn_segment *segment, uint64_t sequence)
{
    /* The rank must see the reply before the number. */
    sbn_store_seq_cst(&segment->worker.replied, sequence);
}

void sbn_announce_worker_sleep(struct sbn_segment *segment, bool sleeps)
{
    sbn_store_seq_cst(&segment->worker.sleeps, sleeps);
}

bool sbn_may_post_silently(const struct sbn_segment *segment, uint64_t served)
{
    return sbn_load_seq_cst(&segment->rank.captured) ||
           sbn_load_seq_cst(&segment->rank.enqueued) > served;
}
