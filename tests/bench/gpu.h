/* The parts of the GPU's benchmark. With --brief they time almost nothing, and only show that they
 * run. */
#pragma once

#include "tests/support/job.h"

extern bool is_brief;

/* For the groups that make their first CUDA call from now on. */
enum { FENCED, WORDS, EXCHANGES };
void choose_exchange(int exchange);

/* Each runs as the only rank of a job. The first makes its own groups instead. */
void time_exchanges(struct rank *self);
void time_kernels(struct rank *self);
