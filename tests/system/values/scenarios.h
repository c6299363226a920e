/* What each rank of a value test does. */
#pragma once

#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/small_layer.h"
#include "tests/support/trial.h"

#include <stdlib.h>

struct scenario {
    const char *name;
    rank_main *main;
    int ranks;
};
#define SCENARIO(main, ranks)                                                                      \
    {                                                                                              \
#main, main, ranks                                                                         \
    }

/* Each ends with one that has no name. */
extern const struct scenario scenarios_of_statistics[];
extern const struct scenario scenarios_of_precision[];
extern const struct scenario scenarios_of_layouts[];
extern const struct scenario scenarios_of_fusion[];
extern const struct scenario scenarios_of_whole_layers[];

/* This rank's. */
extern const struct device *device;

#define FOR_EACH_DTYPE(dtype)                                                                      \
    for (syncbn_dtype dtype = SYNCBN_FLOAT32; (dtype) <= SYNCBN_BFLOAT16; (dtype)++)
#define FOR_EACH_LAYOUT(layout)                                                                    \
    for (syncbn_layout layout = SYNCBN_CHANNELS_FIRST; (layout) <= SYNCBN_CHANNELS_LAST; (layout)++)
#define FOR_EACH_ACTIVATION(activation)                                                            \
    for (syncbn_activation activation = SYNCBN_RELU; (activation) <= SYNCBN_HARDSWISH;             \
         (activation)++)

static inline void check(const struct rank *self, struct trial trial)
{
    trial_check(self->group, device, &trial);
}

struct poison {
    double value;
    int64_t index;
};

static inline double one(const struct sample *sample)
{
    return 1;
}

static inline double poisoned(const struct sample *sample)
{
    const struct poison *poison = sample->argument;
    return sample->rank == 0 && sample->channel == 1 && sample->index == poison->index
               ? poison->value
               : sample->noise;
}
