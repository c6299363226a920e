#include "client/crowding.h"

#include <sys/resource.h>

/* A few times may be a passing kernel thread. A sleeper cannot tell, so it tries again later. */
enum { CROWDED_AFTER = 4, SLEEPS_PER_TRY = 1000 };

bool sbn_should_poll(struct sbn_crowding *crowding)
{
    if (crowding->sleeps_left > 0) {
        crowding->sleeps_left--;
        return false;
    }
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    crowding->streak = usage.ru_nivcsw != crowding->displacements ? crowding->streak + 1 : 0;
    crowding->displacements = usage.ru_nivcsw;
    if (crowding->streak == CROWDED_AFTER)
        *crowding = (struct sbn_crowding){.sleeps_left = SLEEPS_PER_TRY};
    return true;
}
