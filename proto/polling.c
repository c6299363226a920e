#include "proto/polling.h"

#include <sched.h>
#include <sys/param.h>
#include <sys/resource.h>

/* A rank that sleeps may wake on another rank's core, and the two then share it for about this
 * long. */
#define RANK_POLLS_FOR (10 * SBN_MILLISECOND)

/* Between these, a nap adds under 1% to the silence before it. */
#define SHORTEST_NAP (30 * SBN_MICROSECOND)
#define LONGEST_NAP (25 * SBN_MILLISECOND)
enum { NAPS_PER_SILENCE = 128 };

/* A few displacements may be a kernel thread's. A sleeper cannot tell, so it tries again later. */
enum { CROWDED_AFTER = 4, SLEEPS_PER_TRY = 1000 };

void sbn_note_turn(struct sbn_backoff *backoff, struct sbn_backoff_rule rule, uint64_t length,
                   bool is_costly, uint64_t now)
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

void sbn_note_yield(struct sbn_backoff *backoff, uint64_t length, bool is_costly, uint64_t now)
{
    sbn_note_turn(backoff, (struct sbn_backoff_rule){4, SBN_LONGEST_PAUSE}, length, is_costly, now);
}

uint64_t sbn_nap(uint64_t silence)
{
    return MIN(MAX(silence / NAPS_PER_SILENCE, SHORTEST_NAP), LONGEST_NAP);
}

/* Across nodes a worker has tens of microseconds of work in each exchange. A fair scheduler lets it
 * run only once every rank on its core has polled for as long. So there, a rank that shares its
 * core sleeps at once. */
bool sbn_rank_begins_polling(struct sbn_rank_polling *polling)
{
    if (!polling->spans_nodes)
        return true;
    if (polling->sleeps_left > 0) {
        polling->sleeps_left--;
        return false;
    }
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    polling->streak = usage.ru_nivcsw != polling->displacements ? polling->streak + 1 : 0;
    polling->displacements = usage.ru_nivcsw;
    if (polling->streak == CROWDED_AFTER) {
        polling->sleeps_left = SLEEPS_PER_TRY;
        polling->streak = 0;
    }
    return true;
}

bool sbn_rank_yields(struct sbn_rank_polling *polling, uint64_t began, uint64_t *now)
{
    uint64_t before = *now;
    if (sbn_backs_off(&polling->backoff, before) || before - began >= RANK_POLLS_FOR)
        return false;
    sched_yield();
    *now = sbn_now();
    /* A turn of very many pollers is as long as a time slice, and no loss. */
    uint64_t lost_slice = MAX(SBN_LOST_SLICE, polling->node_ranks * (25 * SBN_MICROSECOND));
    sbn_note_yield(&polling->backoff, *now - before, *now - before >= lost_slice, *now);
    return true;
}
