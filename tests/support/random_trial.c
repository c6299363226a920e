#include "tests/support/trial.h"

static bool one_in(struct random *random, int chances)
{
    return random_below(random, chances) == 0;
}

static syncbn_dtype any_dtype(struct random *random)
{
    return SYNCBN_FLOAT32 + random_below(random, 4);
}

static void choose_shape(struct trial *trial, struct random *random, int size)
{
    /* Around the widths of vectors, packs, tiles and blocks. */
    static const int channels[] = {1,  2,  3,  4,  5,  7,  8,   12,  15,  16, 17,
                                   31, 32, 33, 48, 64, 72, 100, 129, 256, 515};
    enum { MOST_ELEMENTS_AN_IMAGE = 6000 };
    trial->channels = channels[random_below(random, COUNT_OF(channels))];
    trial->dims = one_in(random, 8) ? 6 + random_below(random, 3) : 2 + random_below(random, 4);
    double longest =
        pow((double)MOST_ELEMENTS_AN_IMAGE / trial->channels, 1.0 / fmax(1, trial->dims - 2));
    for (int dim = 2; dim < trial->dims; dim++)
        trial->spatial[dim - 2] = 1 + random_below(random, (int)longest + 1);
    for (int rank = 0; rank < size; rank++)
        trial->images[rank] =
            one_in(random, 6)
                ? 0
                : 1 + random_below(random, trial->dims == 2 || one_in(random, 12) ? 40 : 5);
    trial->images[random_below(random, size)] += 2;
}

static void choose_storage(struct trial *trial, struct random *random)
{
    trial->layout = one_in(random, 2) ? SYNCBN_CHANNELS_LAST : SYNCBN_CHANNELS_FIRST;
    int style = random_below(random, 6);
    bool misaligned = one_in(random, 3);
    enum storage common = style == 0 ? random_below(random, STORAGE_KINDS) : DENSE;
    for (int which = 0; which < TRIAL_TENSORS; which++) {
        trial->storage[which] = common;
        if (style == 1)
            trial->storage[which] = random_below(random, STORAGE_KINDS);
        else if (style == 2 && one_in(random, 2))
            trial->storage[which] = CHANNEL_SLICE;
        trial->lead[which] = misaligned ? random_below(random, 9) : 0;
    }
    for (int which = 0; which < TRIAL_TENSORS; which++)
        trial->alias[which] =
            one_in(random, 3) ? 1 + random_below(random, OVER_OTHER_GRAD_Y) : APART;
    trial->no_grad_residual = one_in(random, 6);
    trial->no_grad_x = one_in(random, 8);
    trial->no_parameter_gradients = one_in(random, 8);
}

static void choose_fusion(struct trial *trial, struct random *shared, struct random *own, int size)
{
    static const double slopes[] = {0.01, 0.2, 0, 1.5};
    trial->fused = true;
    trial->activation = random_below(shared, SYNCBN_HARDSWISH + 1);
    trial->negative_slope = slopes[random_below(shared, COUNT_OF(slopes))];
    trial->backward_gets_y = one_in(shared, 3);
    trial->no_y = !trial->eval && one_in(own, 8);
    trial->coefficients = !trial->eval && one_in(own, 6);
    trial->earlier = !trial->eval && one_in(own, 4);
    if (one_in(shared, 3))
        for (int rank = 0; rank < size; rank++)
            trial->masks[rank] = rank ? random_below(shared, MASK_KINDS)
                                      : PADDED + random_below(shared, MASK_KINDS - 1);
    trial->mask_has_gaps = one_in(own, 5);
    trial->recomputes = !trial->eval && one_in(own, 6);
    trial->saves_parameters = !trial->eval && one_in(own, 2);
    trial->forks = one_in(own, 3);
    trial->in_halves = !trial->eval && one_in(own, 3);
}

struct trial random_trial(uint32_t seed, int rank, int size)
{
    struct random shared = random_from(seed), own = random_from(~(seed * TRIAL_MAX_RANKS + rank));
    struct trial trial = {.seed = seed, .dtype = any_dtype(&shared)};
    choose_shape(&trial, &shared, size);
    trial.parameter_dtype = one_in(&shared, 3) ? any_dtype(&shared) : 0;
    trial.running_dtype = one_in(&shared, 4) ? any_dtype(&shared) : 0;
    trial.eval = one_in(&shared, 5);
    trial.without_group = trial.eval && one_in(&shared, 2);
    trial.no_running = !trial.eval && one_in(&shared, 6);
    if (one_in(&shared, 3))
        trial.relu = one_in(&shared, 2);
    else
        choose_fusion(&trial, &shared, &own, size);
    trial.residual = one_in(&shared, 3);
    trial.no_weight = one_in(&shared, 5);
    trial.no_bias = one_in(&shared, 5);
    choose_storage(&trial, &own);
    return trial;
}
