/* A trial is one forward and backward pass of a layer across a group, checked against plain batch
 * normalization in long double over the ranks' inputs put together. Every rank makes all the ranks'
 * data from the seed, so that it can work out the right result alone. */
#pragma once

#include "tests/support/mask.h"
#include "tests/support/random.h"
#include "tests/support/tensor.h"

enum { TRIAL_MAX_RANKS = 8 };

enum trial_tensor { X, RESIDUAL, Y, GRAD_Y, OTHER_GRAD_Y, GRAD_X, GRAD_RESIDUAL, TRIAL_TENSORS };

/* Which input of the same call an output is written over. One that the call lacks means none. */
enum alias { APART, OVER_X, OVER_RESIDUAL, OVER_Y, OVER_GRAD_Y, OVER_OTHER_GRAD_Y };

/* One value to be made. */
struct sample {
    int rank, channel;
    int64_t index, count; /* among this rank's values of the channel */
    double noise;         /* a standard normal one */
    const void *argument;
};

/* Zeros are the defaults. */
struct trial {
    uint32_t seed;
    syncbn_dtype dtype, parameter_dtype, running_dtype;
    int channels;
    int dims;
    int64_t images[TRIAL_MAX_RANKS];
    int64_t spatial[SYNCBN_MAX_DIMS - 2];

    syncbn_layout layout;
    enum storage storage[TRIAL_TENSORS];
    int lead[TRIAL_TENSORS];
    enum alias alias[TRIAL_TENSORS];
    unsigned threads;
    void (*run_on_threads)(void (*work)(void *), void *argument, unsigned count, unsigned zero);

    bool eval, without_group, relu, residual;
    bool no_weight, no_bias, no_running, no_grad_x, no_parameter_gradients;
    bool no_grad_residual;
    bool residual_cancels; /* it puts the activation's input within rounding of 0 */

    /* Any of these makes it use the fused calls. Then `relu` must not be set. */
    syncbn_activation activation;
    bool fused, no_y, coefficients;
    bool forks;                            /* the output's gradient comes as two terms */
    bool in_halves;                        /* backward posts and then waits */
    bool recomputes;                       /* forward is followed by syncbn_recompute */
    bool saves_parameters;                 /* after forward, the layer's bias is lost */
    bool earlier;                          /* the running statistics start from other arrays */
    enum mask_kind masks[TRIAL_MAX_RANKS]; /* the inputs are NaN or infinite at the padding */
    bool mask_has_gaps;
    double negative_slope;
    bool backward_gets_y; /* the same on every rank */

    double (*x)(const struct sample *sample);
    double (*grad_y)(const struct sample *sample);
    double (*residual_value)(const struct sample *sample);
    const void *argument;
};

/* This rank's results, for checks beyond the oracle's. Tensors are in (N, C, ...) order. */
struct results {
    int64_t elements;
    double *y, *grad_x, *grad_residual, *grad_weight, *grad_bias, *bias;
    double *saved, *running_mean, *running_var;
};

struct results trial_run(syncbn_group *group, const struct device *device,
                         const struct trial *trial);
void results_free(struct results *results);

/* Runs it, and returns a hash of this rank's results. */
uint32_t trial_check(syncbn_group *group, const struct device *device, const struct trial *trial);

/* The shape is the same on every rank. How it is stored and which gradients are wanted is not. */
struct trial random_trial(uint32_t seed, int rank, int size);
