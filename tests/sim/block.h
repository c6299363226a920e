/* One block on the calling thread, whose thread-local variables are its shared memory. */
#pragma once

#include "tests/sim/kernel.h"

/* Calls after_polls() whenever every thread has had a turn and some have polled. */
void sim_run_block(const struct sim_kernel *kernel, const void *parameter, unsigned block,
                   void (*after_polls)(void));

/* Other numbers in every run: results must not depend on them. */
unsigned sim_random_below(unsigned bound);
void sim_random_order(unsigned *order, unsigned count);
