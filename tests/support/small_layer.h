/* A one-channel fp64 layer whose state outlasts a call. */
#pragma once

#include "tests/support/trial.h"

struct small_layer {
    struct tensor state; /* running mean, running variance, a count of batches, and what is saved */
    syncbn_layer layer;
    const struct device *device;
};

struct small_layer small_layer_create(const struct device *device);

/* Of `count` values, which is 0 or 1. Waits for the result. */
syncbn_status small_layer_forward(syncbn_group *group, const struct small_layer *small, int count,
                                  double value);

/* Checks its state, and frees it. */
void small_layer_finish(struct small_layer *small, double mean, double variance, int64_t batches);
