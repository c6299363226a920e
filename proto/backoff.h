/* Keeps a poller from a mistake that it has just made, for ranks and workers alike.
 *
 * Among pollers that share a core, a yield is the cheapest way to take turns. But a thread that
 * computes, such as a data loader or a spinning OpenMP thread, keeps the core for its whole time
 * slice: milliseconds, in every exchange. So a long yield starts a pause, which grows while they
 * keep coming. */
#pragma once

#include "proto/clock.h"

#include <stdbool.h>

/* Less than any time slice, and more than a round among pollers. */
#define SBN_LOST_SLICE (SBN_MILLISECOND / 2)

#define SBN_SHORTEST_PAUSE (2 * SBN_MILLISECOND)
#define SBN_LONGEST_PAUSE (512 * SBN_MILLISECOND)

/* Start it from zeros. */
struct sbn_backoff {
    uint64_t until, pause;
    uint64_t calm; /* time in harmless turns since the last costly one */
};

static inline bool sbn_backs_off(const struct sbn_backoff *backoff, uint64_t now)
{
    return now < backoff->until;
}

struct sbn_backoff_rule {
    /* A costly turn after this many times its length of calm was an interrupt, or a passing kernel
     * thread. */
    unsigned calm_per_loss;
    uint64_t longest_pause;
};

static inline void sbn_note_turn(struct sbn_backoff *backoff, struct sbn_backoff_rule rule,
                                 uint64_t length, bool is_costly, uint64_t now)
{
    if (!is_costly) {
        backoff->calm += length;
        return;
    }
    if (backoff->pause == 0 || backoff->calm > rule.calm_per_loss * length)
        backoff->pause = SBN_SHORTEST_PAUSE;
    else if (backoff->pause < rule.longest_pause)
        backoff->pause *= 4;
    backoff->until = now + backoff->pause;
    backoff->calm = 0;
}

static inline void sbn_note_yield(struct sbn_backoff *backoff, uint64_t length, bool is_costly,
                                  uint64_t now)
{
    sbn_note_turn(backoff, (struct sbn_backoff_rule){4, SBN_LONGEST_PAUSE}, length, is_costly, now);
}
