/* One rank's buffers for syncbn_reduce, and a call that checks its result. */
#pragma once

#include "tests/support/expect.h"

struct exchanger {
    syncbn_group *group;
    int channels;
    double *local, *global; /* sums, then squares, then a count */
};

struct exchanger exchanger_create(syncbn_group *group, int channels);
void exchanger_free(struct exchanger *exchanger);
void exchanger_reduce(void *argument);
