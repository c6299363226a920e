/* CUDA's own waits cannot be interrupted, so these ask again and again. */
#include "client/drain.h"

#include "client/exchange.h"
#include "client/gpu.h"
#include "proto/atomic.h"
#include "proto/handshake.h"

#include <sched.h>
#include <sys/param.h>

#define POLL_FOR (1 * SBN_MILLISECOND)
#define LONGEST_NAP (10 * SBN_MILLISECOND)
enum { NAPS_PER_WAIT = 64 };

static void pause_after(uint64_t waited)
{
    if (waited < POLL_FOR)
        sched_yield();
    else
        sbn_sleep(MIN(waited / NAPS_PER_WAIT, LONGEST_NAP));
}

sbn_status sbn_drain(syncbn_group *group)
{
    if (!group->gpu)
        return SBN_OK;
    uint64_t began = sbn_now(), next_look = sbn_group_next_look(group, SBN_NEVER);
    for (bool busy; !sbn_gpu_query(group, &busy);) {
        if (!busy)
            return SBN_OK;
        uint64_t now = sbn_now();
        if (now >= next_look) {
            if (sbn_group_check_interrupt(group, sbn_thread_error()))
                break;
            next_look = sbn_group_next_look(group, SBN_NEVER);
        }
        pause_after(now - began);
    }
    return sbn_group_break(group);
}

void sbn_drain_at_exit(syncbn_group *group, int exit_status)
{
    const struct sbn_segment *segment = group->segment;
    uint64_t began = sbn_now(), deadline = 0, progress = UINT64_MAX;
    for (bool busy; !sbn_gpu_query(group, &busy) && busy;) {
        uint64_t now = sbn_now();
        if (exit_status != 0) {
            sbn_error_set(sbn_thread_error(), SBN_ERR_ABORTED,
                          "aborted: it is exiting with status %d", exit_status);
            sbn_group_break(group);
            return;
        }
        uint64_t before = progress;
        progress = sbn_load(&segment->rank.posted) + sbn_load(&segment->worker.replied);
        if (progress != before)
            deadline = sbn_exchange_deadline(group);
        if (sbn_is_broken(segment))
            deadline = MIN(deadline, now + SBN_GRACE);
        if (now >= deadline) {
            sbn_error_set(sbn_thread_error(), SBN_ERR_TIMEOUT,
                          "at exit, its CUDA stream did not come to the next exchange within %g s",
                          sbn_seconds(group->join.timeout_ns));
            sbn_group_break(group);
            return;
        }
        pause_after(now - began);
    }
}
