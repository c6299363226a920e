#include "daemon/worker/polling.h"

#include <sys/param.h>

#define POLL_FOR (1 * SBN_MILLISECOND)

/* Beside a wait this long, a sleep costs little. */
#define A_WHILE (40 * SBN_MICROSECOND)

/* A poller counts as busy, so the scheduler may pack two data loaders on one core to leave it
 * another. A rest now and then lets one of them come. */
#define REST_EVERY (10 * SBN_MILLISECOND)
#define POLL_BEFORE_A_REST (200 * SBN_MICROSECOND)

/* Between these, a nap adds under 1% to the silence before it. */
#define SHORTEST_NAP (30 * SBN_MICROSECOND)
#define LONGEST_NAP (25 * SBN_MILLISECOND)
enum { NAPS_PER_SILENCE = 128 };

void polling_note_news(struct polling *polling, uint64_t now)
{
    polling->last_news = now;
    polling->has_yielded = false;
}

void polling_note_yield(struct polling *polling, uint64_t length, uint64_t needed_for, uint64_t now)
{
    polling->has_yielded = true;
    sbn_note_yield(&polling->sharing, length, length >= A_WHILE, now);
    sbn_note_yield(&polling->blocking, length, MIN(length, needed_for) >= SBN_LOST_SLICE, now);
}

bool polling_goes_on(const struct polling *polling, struct prospect prospect, uint64_t now)
{
    if (sbn_backs_off(&polling->blocking, now))
        return false;
    if (!polling->has_yielded)
        return true;
    uint64_t silence = now - polling->last_news;
    if (prospect.awaits != AWAITS_NETWORK) {
        /* A rank on this core hands it back when it posts, so one yield does. If that returns at
         * once, the two are in different control groups, and more would only take the rank's time.
         */
        if (prospect.beside_a_rank && sbn_backs_off(&polling->sharing, now))
            return prospect.awaits == AWAITS_OTHER_POSTS && silence < A_WHILE;
        if (now >= polling->slept_at + REST_EVERY)
            return silence < POLL_BEFORE_A_REST;
    }
    return silence < POLL_FOR;
}

uint64_t polling_nap(uint64_t silence)
{
    return MIN(MAX(silence / NAPS_PER_SILENCE, SHORTEST_NAP), LONGEST_NAP);
}
