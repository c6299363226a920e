/* Sizes, strides and alignments. */
#include "tests/system/values/scenarios.h"

static void sizes_and_pointers_may_be_off_the_vector_width(struct rank *self)
{
    FOR_EACH_DTYPE (dtype) {
        for (int size = 1; size <= 35; size++) {
            struct trial trial = {.seed = size,
                                  .dtype = dtype,
                                  .dims = 3,
                                  .images = {3, 2},
                                  .relu = size % 2,
                                  .residual = size % 3};
            for (int which = 0; which < TRIAL_TENSORS && size % 4 == 1; which++)
                trial.lead[which] = (size + which) % 8;
            trial.channels = 3;
            trial.spatial[0] = size;
            check(self, trial);
            trial.channels = size;
            trial.spatial[0] = 13;
            trial.layout = SYNCBN_CHANNELS_LAST;
            check(self, trial);
        }
    }
}

static void each_tensor_may_have_its_own_strides(struct rank *self)
{
    for (enum storage storage = DENSE; storage < STORAGE_KINDS; storage++) {
        for (int which = 0; which < TRIAL_TENSORS; which++) {
            struct trial trial = {.dtype = SYNCBN_FLOAT32 + (storage + which) % 4,
                                  .channels = 20,
                                  .dims = 4,
                                  .images = {3, 2},
                                  .spatial = {7, 9},
                                  .layout = (self->rank + which) % 2,
                                  .activation = (storage + 2 * which) % (SYNCBN_HARDSWISH + 1),
                                  .negative_slope = 0.1,
                                  .residual = true};
            trial.relu = !trial.activation;
            trial.backward_gets_y = which == Y;
            trial.storage[which] = storage;
            check(self, trial);
        }
    }
}

static void many_short_planes_work_in_every_form(struct rank *self)
{
    /* With a multiple of 8 channels, a GPU walks the images as rows. */
    static const int lengths[] = {2, 23, 47, 49, 96, 97}, channels[] = {1101, 96, 47, 40, 23, 24};
    FOR_EACH_DTYPE (dtype) {
        for (int i = 0; i < COUNT_OF(lengths); i++) {
            struct trial trial = {.dtype = dtype,
                                  .channels = channels[i],
                                  .dims = 3,
                                  .images = {19, 16},
                                  .spatial = {lengths[i]},
                                  .eval = (dtype + i) % 4 == 0,
                                  .relu = i % 2,
                                  .residual = dtype % 2};
            if (!trial.relu)
                trial.activation = (3 * dtype + i / 2) % (SYNCBN_HARDSWISH + 1);
            trial.storage[GRAD_Y] = self->rank ? CHANNEL_SLICE : DENSE;
            check(self, trial);
        }
    }
}

const struct scenario scenarios_of_layouts[] = {
    SCENARIO(sizes_and_pointers_may_be_off_the_vector_width, 2),
    SCENARIO(each_tensor_may_have_its_own_strides, 2),
    SCENARIO(many_short_planes_work_in_every_form, 2),
    {0},
};
