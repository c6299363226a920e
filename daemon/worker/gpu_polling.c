#include "daemon/worker/gpu_polling.h"

#include <string.h>
#include <sys/param.h>

#define SPIN_FOR (10 * SBN_MILLISECOND)

/* Falling asleep and waking take up to this long in a virtual machine. */
#define WAKING (22 * SBN_MICROSECOND)
#define NETWORK_ROUND (50 * SBN_MICROSECOND)

/* If a step does not repeat itself, a post waits no longer than this. */
#define LONGEST_GAP (1 * SBN_MILLISECOND)

/* A core that is the worker's for 97% of the time is its own. Each try for one may cost a slice. */
static const struct sbn_backoff_rule crowding = {32, 4 * SBN_LONGEST_PAUSE};

static uint64_t sleep_beside_others(const struct gpu_polling *polling, struct prospect prospect,
                                    uint64_t nap, uint64_t now)
{
    if (prospect.awaits == AWAITS_NETWORK)
        return now - polling->last_news < NETWORK_ROUND ? 0 : nap;
    uint64_t gap = polling->expected_gap, due = polling->replied_at + gap;
    uint64_t margin = WAKING + gap / 32;
    if (now + margin + WAKING < due)
        return due - margin - now;
    return now < due + margin ? 0 : nap;
}

uint64_t gpu_polling_sleep(const struct gpu_polling *polling, struct prospect prospect,
                           uint64_t now)
{
    uint64_t silence = now - polling->last_news;
    uint64_t nap = prospect.from_a_gpu ? polling_nap(silence) : SBN_NEVER;
    if (!sbn_backs_off(&polling->crowded, now))
        return silence < SPIN_FOR ? 0 : nap;
    uint64_t sleep = sleep_beside_others(polling, prospect, nap, now);
    uint64_t owed = MIN(now - polling->running_since, LONGEST_GAP) + WAKING;
    return sleep > 0 ? MAX(sleep, owed) : 0;
}

void gpu_polling_note_spin(struct gpu_polling *polling, uint64_t length, uint64_t now)
{
    bool lost_the_core = length >= SBN_LOST_SLICE;
    sbn_note_turn(&polling->crowded, crowding, length, lost_the_core, now);
    if (lost_the_core)
        polling->running_since = now;
}

void gpu_polling_note_waking(struct gpu_polling *polling, uint64_t now)
{
    polling->running_since = now;
}

void gpu_polling_note_all_posted(struct gpu_polling *polling, uint64_t now)
{
    uint32_t *gaps = polling->gaps[polling->layer];
    memmove(gaps + 1, gaps, (GPU_POLLING_STEPS - 1) * sizeof *gaps);
    gaps[0] = (uint32_t)MIN(now - polling->replied_at, LONGEST_GAP);
}

/* To be early costs little, so it expects the shortest. */
void gpu_polling_note_reply(struct gpu_polling *polling, uint64_t layer_hash, uint64_t now)
{
    polling->layer = layer_hash % GPU_POLLING_LAYERS;
    polling->replied_at = polling->last_news = now;
    polling->expected_gap = UINT32_MAX;
    for (int step = 0; step < GPU_POLLING_STEPS; step++)
        polling->expected_gap = MIN(polling->expected_gap, polling->gaps[polling->layer][step]);
}

bool gpu_polling_needs_room(const struct gpu_polling *polling, uint64_t now)
{
    return polling->crowded.pause == crowding.longest_pause &&
           sbn_backs_off(&polling->crowded, now);
}
