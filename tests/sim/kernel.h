/* Runs a kernel on the CPU, with a fiber for each thread. Blocks start in a shuffled order, as many
 * as the device has room for, and take turns when they poll. Threads take turns in a shuffled order
 * too, and give way at barriers, shuffles and polls. Relaxed stores land late and out of order, and
 * a relaxed load may see a word's last value again.
 *
 * This finds wrong indices, missing barriers, dependence on order, and blocks that wait for each
 * other. It cannot find a missing fence around plain accesses, which are coherent here. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { SIM_MAX_THREADS = 256, SIM_MAX_PARAMETER_BYTES = 4096 };

struct sim_index {
    unsigned x;
};
/* Kernels read these all the time, from another library. */
#define SIM_THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))
extern SIM_THREAD_LOCAL struct sim_index threadIdx, blockIdx, blockDim, gridDim;

struct sim_kernel {
    void (*function)(void);
    void (*invoke)(void (*function)(void), const void *parameter);
    unsigned blocks, threads;
    bool fills_a_multiprocessor; /* with each block; otherwise two fit */
};

/* For the stream that runs it. */
void sim_run_kernel(const struct sim_kernel *kernel, const void *parameter);

/* For the host. */
cudaError_t sim_load_kernel(void);
cudaError_t sim_launch(const struct sim_kernel *kernel, const void *parameter, size_t size,
                       cudaStream_t stream);

/* For a kernel's threads. */
bool sim_barrier(bool vote); /* returns whether any voted yes */
uint64_t sim_shuffle(uint64_t value, unsigned from_lane);
void sim_poll(void);
void sim_load_relaxed(const uint64_t *words, uint64_t values[2]);
void sim_store_relaxed(uint64_t *word, uint64_t value);
void sim_land_stores(void); /* all of this kernel's */

#ifdef __cplusplus
}
#endif
