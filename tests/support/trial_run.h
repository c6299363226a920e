/* One run of a trial, for the files that solve it, make its calls and compare the two. */
#pragma once

#include "tests/support/oracle.h"
#include "tests/support/trial.h"

#include <float.h>

enum parameter { WEIGHT, BIAS, RUNNING_MEAN, RUNNING_VAR, PARAMETERS };

struct run {
    const struct trial *trial;
    const struct device *device;
    syncbn_group *group;
    syncbn_batch batch;
    syncbn_dtype parameter_dtype, running_dtype;
    int64_t plane;                   /* positions in one image */
    int64_t counts[TRIAL_MAX_RANKS]; /* each rank's valid positions */
    int64_t total, first, count;     /* all of those, and this rank's among them */
    struct mask mask;                /* this rank's */
    syncbn_input stored_mask;
    struct tensor valid, saved_parameters;
    double *whole[TRIAL_TENSORS]; /* channel after channel */
    double *parameters[PARAMETERS];
    struct oracle *oracles;
};

/* The error allowed for arithmetic, as a share of a result's scale. */
static inline long double accuracy(const struct run *run, int channel)
{
    const struct oracle *oracle = &run->oracles[channel];
    if (run->batch.dtype != SYNCBN_FLOAT64)
        return 4e-6L;
    /* The mean is a double, and its last bit matters once it is far from 0. */
    return 1e-12L + 8 * DBL_EPSILON * fmaxl(fabsl(oracle->mean) * oracle->invstd, 0);
}

static inline bool gates_with_y(const struct trial *trial)
{
    return trial->relu ||
           (trial->backward_gets_y && trial->activation && trial->activation <= SYNCBN_LEAKY_RELU);
}

static inline int channel_of(const struct run *run, int64_t element)
{
    return (int)(element / run->plane % run->trial->channels);
}

/* Among the whole batch's valid values of the element's channel. It is -1 for padding. */
static inline int64_t position_of(const struct run *run, int64_t element)
{
    const int64_t image = element / run->plane / run->trial->channels;
    const int64_t place = run->mask.places[image * run->plane + element % run->plane];
    return place < 0 ? -1 : run->first + place;
}

/* trial_solve.c: makes all ranks' data, and the right results. */
void trial_solve(struct run *run);
void trial_free_solution(struct run *run);

/* trial_compare.c. The caller frees the values that these return. */
double *check_tensor(const struct run *run, const char *what, const struct tensor *tensor,
                     struct truth (*truth)(const struct oracle *, int64_t));
double *check_running(const struct run *run, const char *what, const struct tensor *tensor,
                      struct truth (*truth)(const struct oracle *));
double *check_gradient(const struct run *run, const char *what, const struct tensor *tensor,
                       struct truth (*truth)(const struct oracle *, int64_t, int64_t));
double *check_saved(const struct run *run, const struct tensor *saved);
void check_coefficients(const struct run *run, struct tensor *coefficients, bool backward);
uint32_t hash_into(uint32_t hash, const double *values, int64_t count);
void expect_same_bits_everywhere(const struct run *run, const struct results *results);
