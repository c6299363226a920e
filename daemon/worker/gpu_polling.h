/* When a worker that serves GPUs sleeps. No I/O, and no clock.
 *
 * A GPU stands idle while it waits, and cannot wake anyone. So this worker never yields: it spins.
 *
 * But where it shares its core with a data loader, a fair scheduler takes the core from a spinner
 * for milliseconds at a time. It lets a thread run at once only if that has slept as long as it
 * last ran. So a worker that has lost its core spins only around the moment at which the next
 * exchange is due. A training step repeats itself, and that moment follows from the layer that was
 * answered last. */
#pragma once

#include "daemon/worker/polling.h"

enum { GPU_POLLING_LAYERS = 8192, GPU_POLLING_STEPS = 4 };

/* Start it from zeros. */
struct gpu_polling {
    struct sbn_backoff crowded;
    uint64_t last_news, replied_at, running_since;

    /* By a hash of the layer: the time from its reply until all had posted again, in the latest
     * steps. */
    uint32_t gaps[GPU_POLLING_LAYERS][GPU_POLLING_STEPS];
    uint32_t layer, expected_gap;
};

/* How long the worker may sleep: 0 to spin, and SBN_NEVER until something wakes it. */
uint64_t gpu_polling_sleep(const struct gpu_polling *polling, struct prospect prospect,
                           uint64_t now);

/* `length` is the time between two looks for news. */
void gpu_polling_note_spin(struct gpu_polling *polling, uint64_t length, uint64_t now);
void gpu_polling_note_waking(struct gpu_polling *polling, uint64_t now);
void gpu_polling_note_all_posted(struct gpu_polling *polling, uint64_t now);
void gpu_polling_note_reply(struct gpu_polling *polling, uint64_t layer_hash, uint64_t now);

/* Whether it has kept losing its core, and should look further for one. */
bool gpu_polling_needs_room(const struct gpu_polling *polling, uint64_t now);
