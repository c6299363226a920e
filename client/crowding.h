/* Whether a rank of a group that spans nodes should poll for its reply.
 *
 * Across nodes a worker has tens of microseconds of work in each exchange. A fair scheduler lets it
 * have those only once every rank on its core has polled for as long. So there, a rank that shares
 * its core sleeps at once. */
#pragma once

#include <stdbool.h>

/* Start it from zeros. */
struct sbn_crowding {
    long displacements; /* by other threads, so far */
    int streak;         /* of waits with one since the last */
    int sleeps_left;
};

bool sbn_should_poll(struct sbn_crowding *crowding);
