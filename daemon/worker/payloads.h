/* The payloads of the requests that local_ranks_observe has found, whole or as their words arrive.
 */
#pragma once

#include "daemon/worker/local_ranks.h"

/* Adds requests to the total in the order of their ranks, up to the first word that is missing, or
 * the first request that is malformed or does not agree. Returns whether it has them all. */
bool payloads_merge(struct local_ranks *local, struct partial *total);

/* Reads one more request that cannot be merged yet. That brings it into this core's cache, and
 * shows whether it is complete. */
void payloads_read_ahead(struct local_ranks *local);

/* The lowest channel in which a rank's request holds an infinity or a NaN, or -1. */
int payloads_find_non_finite(const struct local_ranks *local, int rank);
