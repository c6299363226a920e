/* Simulated devices and their contexts. The environment describes them:
 *
 * CUDA_SIM                  "no-gpu", "old-driver", "old-gpu", "other-gpus", "exclusive", "mps", or
 *                           "pageable" for a GPU that reaches plain host memory
 * CUDA_SIM_DEVICES          how many there are, up to 8, which is the default
 * CUDA_SIM_MULTIPROCESSORS  how large each claims to be; 4
 * CUDA_SIM_FREE             how many of those multiprocessors run blocks; all, up to 8
 * CUDA_SIM_CACHE_BYTES      the L2 cache that each claims; 256 KiB
 * CUDA_SIM_NUMA_NODE        the node that they are near; none
 * CUDA_SIM_ONLY_DEVICE      the process aborts if it makes a context on any other
 */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIM_MAX_DEVICES = 8, SIM_WARP = 32, SIM_NO_CONTEXT = -1 };

#define SIM_REQUIRE(condition)                                                                     \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "runtime error in the simulator: %s\n", #condition), abort()))

static inline bool sim_is_set_to(const char *variable, const char *value)
{
    const char *actual = getenv(variable);
    return actual && strcmp(actual, value) == 0;
}

/* The device of this thread's context. */
extern __thread int sim_context;

/* Calls of the runtime so far, for tests. Each call begins with one of the next two functions. */
extern unsigned long sim_calls;

/* Returns the current device, which is 0 on a thread with no context. */
int sim_begin_call(void);

/* The same, for a call that needs the context, and so makes it. */
int sim_begin_call_in_context(void);

void sim_make_context(int device);
bool sim_has_context(int device);
bool sim_can_reach(int device, int owner);
int sim_count_free_multiprocessors(void);
