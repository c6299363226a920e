/* Whether a waiting worker spins, yields or sleeps. No I/O, and no clock.
 *
 * While its ranks are all on the host, it yields and backs off as they do (proto/polling.h).
 *
 * A GPU stands idle while it waits, and cannot wake anyone, so a worker that serves GPUs spins. But
 * beside a data loader, a fair scheduler takes the core from a spinner for milliseconds at a time.
 * It lets a thread run at once only if that has slept as long as it last ran. So a worker that has
 * lost its core spins only around the moment at which the next exchange is due. A training step
 * repeats itself, and that moment follows from the layer that was answered last. */
#pragma once

#include "daemon/common/common.h"
#include "proto/polling.h"

enum { POLLING_LAYERS = 8192, POLLING_STEPS = 4 };

/* What may come next, and where the worker waits for it. */
struct wait_state {
    enum { AWAITS_FIRST_POST, AWAITS_OTHER_POSTS, AWAITS_NETWORK } awaits;
    bool from_a_gpu;    /* which cannot ring the doorbell */
    bool beside_a_rank; /* which is not waiting, and needs this core */
};

/* Start it from zeros. */
struct polling {
    uint64_t last_news;

    /* For ranks on the host. */
    struct sbn_backoff blocking; /* someone keeps this core while the ranks wait */
    uint64_t slept_at;
    bool has_yielded; /* since the news */

    /* For GPUs. */
    struct sbn_backoff crowded;
    uint64_t replied_at, running_since;
    uint32_t layer, expected_gap;
    /* By a hash of the layer: the time from its reply until all had posted again, in the latest
     * steps. */
    uint32_t gaps[POLLING_LAYERS][POLLING_STEPS];
};

void polling_note_news(struct polling *polling, uint64_t now);

/* For ranks on the host. `needed_for` is how long the group has waited for the worker alone. */
bool polling_goes_on(const struct polling *polling, struct wait_state wait, uint64_t now);
void polling_note_yield(struct polling *polling, uint64_t length, uint64_t needed_for,
                        uint64_t now);

/* How long to sleep for that rank's ring alone, or 0 if any rank should ring. No exchange completes
 * without it, and another rank's ring would only take the core from it. */
uint64_t polling_sleep_for_one(const struct polling *polling, struct wait_state wait, uint64_t now);

/* For GPUs. How long the worker may sleep: 0 to spin, and SBN_NEVER until something wakes it. */
uint64_t polling_sleep(const struct polling *polling, struct wait_state wait, uint64_t now);

/* `length` is the time between two looks for news. */
void polling_note_spin(struct polling *polling, uint64_t length, uint64_t now);
void polling_note_waking(struct polling *polling, uint64_t now);
void polling_note_all_posted(struct polling *polling, uint64_t now);
void polling_note_reply(struct polling *polling, uint64_t layer_hash, uint64_t now);

/* Whether it has kept losing its core, and should look further for one. */
bool polling_needs_room(const struct polling *polling, uint64_t now);
