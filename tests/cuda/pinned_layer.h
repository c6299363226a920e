/* A tiny layer with known results, for tests of two ranks. Rank 0 is on the GPU, real or simulated,
 * and rank 1 on the host unless a test says otherwise. */
#pragma once

#include "tests/cuda/gpu.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"

enum { CHANNELS = 4 };
enum milestone { STARTED, PREPARED, READY, DONE };

/* In memory that host and GPU both reach. A rank has one image, with one level in every channel. */
struct state {
    double x[CHANNELS], y[CHANNELS], grad_y[CHANNELS], grad_x[CHANNELS], saved[2 * CHANNELS];
    double running_mean[CHANNELS], running_var[CHANNELS];
    int64_t batches;
    uint64_t release;
};

extern struct state *state_of_rank;
extern syncbn_device device_of_rank;

struct state *enter(const struct rank *self, bool on_gpu);
void set_level(double level);
syncbn_status pass(const struct rank *self, bool backward, cudaStream_t stream);
syncbn_status post_backward(const struct rank *self, cudaStream_t stream);
syncbn_status forward(const struct rank *self, cudaStream_t stream);

/* The first exchange waits on the host. After it, a rank that has its GPU to itself polls there. */
struct state *warm_up(const struct rank *self);

/* For the levels 0 and 4: the mean is 2, and invstd is 1 / sqrt(4 + 12). */
void expect_done(const struct rank *self, int64_t batches);

struct scenario {
    rank_main *main;
    int gpus;
    double timeout;
};

void run_scenario(void **state);

#define SCENARIO(main, gpus, timeout)                                                              \
    {                                                                                              \
#main, run_scenario, daemon_start, daemon_finish, &(struct scenario)                       \
        {                                                                                          \
            main, gpus, timeout                                                                    \
        }                                                                                          \
    }
