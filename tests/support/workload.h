/* Exchanges of many kinds and widths, each checked against the whole group's data in long double.
 * The data depend on the step and the rank alone. */
#pragma once

#include "tests/support/job.h"

/* Returns `hash` with the bits of the results mixed in. */
uint32_t workload_step(syncbn_group *group, int step, uint32_t hash);

/* A rank's main for a job whose argument is a `struct workload`. It leaves its hash in the job's
 * numbers, and reaches milestone 0 at the end. */
struct workload {
    int steps;
    uint32_t delay_seed; /* if not 0, ranks dawdle at random */
};
void workload_run(struct rank *self);

/* Waits for the ranks, frees the job, and returns the hash that all must have. */
uint32_t workload_finish(struct job *job);
