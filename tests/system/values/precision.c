/* Values that are hard to sum. */
#include "tests/system/values/scenarios.h"

#include <float.h>

static double constant(const struct sample *sample)
{
    return *(const double *)sample->argument * (sample->channel % 2 ? -1 : 0.7);
}

static void a_constant_channel_gives_exactly_the_bias(struct rank *self)
{
    static const double largest[] = {[SYNCBN_FLOAT32] = FLT_MAX,
                                     [SYNCBN_FLOAT64] = DBL_MAX,
                                     [SYNCBN_FLOAT16] = 65504,
                                     [SYNCBN_BFLOAT16] = 0x1.fep127};
    FOR_EACH_DTYPE (dtype) {
        FOR_EACH_LAYOUT (layout) {
            for (int large = 0; large < 2; large++) {
                double value = large ? largest[dtype] : 1234.567;
                struct trial trial = {.dtype = dtype,
                                      .parameter_dtype = dtype,
                                      .running_dtype = SYNCBN_FLOAT64,
                                      .channels = 3,
                                      .dims = 3,
                                      .images = {3, 0, 7},
                                      .spatial = {333},
                                      .layout = layout,
                                      .x = constant,
                                      .argument = &value};
                struct results results = trial_run(self->group, device, &trial);
                for (int c = 0; c < 3; c++)
                    EXPECT(results.saved[3 + c] == 1 / sqrt(1e-5) &&
                           results.running_var[c] == 1 - 0.1);
                for (int64_t i = 0; i < results.elements; i++)
                    EXPECT(results.y[i] == results.bias[i / 333 % 3]);
                results_free(&results);
            }
        }
    }
}

static double hard_to_sum(const struct sample *sample)
{
    switch (sample->channel) {
    case 0:
        return 1e3 + sample->noise;
    case 1:
        return 1e6 + sample->noise;
    case 2:
        return -1e-3 + 1e-9 * sample->noise;
    case 3:
        return 1e6 * sample->rank + sample->noise;
    default: /* as at the edge of a padded image */
        return sample->index % 224 < 2 ? 0 : 1e5 + sample->noise;
    }
}

static void a_mean_far_from_zero_costs_no_precision(struct rank *self)
{
    FOR_EACH_LAYOUT (layout) {
        struct trial trial = {.channels = 5,
                              .dims = 4,
                              .images = {3, 1},
                              .spatial = {224, 224},
                              .layout = layout,
                              .x = hard_to_sum};
        check(self, trial);

        trial.grad_y = one;
        trial.storage[GRAD_Y] = layout ? DENSE : BROADCAST;
        trial.parameter_dtype = SYNCBN_FLOAT64;
        struct results results = trial_run(self->group, device, &trial);
        double totals[5];
        EXPECT_OK(syncbn_sum(self->group, "grad_weight",
                             &(syncbn_sums){.channels = 5, .sum = results.grad_weight},
                             &(syncbn_totals){.sum = totals}));
        /* It is a sum of 200,704 terms of size 1. A mean kept in fp32 would leave thousands. */
        for (int c = 0; c < 5; c++)
            EXPECT_NEAR(totals[c], 0, 200704 * FLT_EPSILON);
        results_free(&results);
    }
}

/* Channel c has its outlier at position c. */
static double outlier_at_channel(const struct sample *sample)
{
    return sample->rank == 0 && sample->index == sample->channel ? 1e4 : sample->noise;
}

/* In a long channel: at its ends, and at one or two of the places that the shift is chosen from. */
static double outlier_at_probes(const struct sample *sample)
{
    int64_t n = sample->count;
    const int64_t places[][2] = {{0, 0}, {n - 1, n - 1}, {n / 5, n / 5}, {n / 5, n / 2 + n / 7}};
    const int64_t *at = places[sample->channel];
    return sample->rank == 0 && (sample->index == at[0] || sample->index == at[1]) ? 1e4
                                                                                   : sample->noise;
}

static void an_outlier_in_any_position_costs_no_precision(struct rank *self)
{
    FOR_EACH_LAYOUT (layout) {
        check(self, (struct trial){.channels = 294,
                                   .dims = 3,
                                   .images = {2, 1},
                                   .spatial = {147},
                                   .layout = layout,
                                   .x = outlier_at_channel});
        check(self, (struct trial){.channels = 4,
                                   .dims = 4,
                                   .images = {4, 0},
                                   .spatial = {224, 224},
                                   .layout = layout,
                                   .x = outlier_at_probes});
    }
}

static double huge(const struct sample *sample)
{
    return sample->noise * (sample->channel ? 1e30 : 1e20);
}

static void squares_may_pass_the_range_of_fp32(struct rank *self)
{
    FOR_EACH_LAYOUT (layout)
        for (int half = 0; half < 2; half++)
            check(self, (struct trial){.dtype = half ? SYNCBN_BFLOAT16 : SYNCBN_FLOAT32,
                                       .running_dtype = SYNCBN_FLOAT64,
                                       .channels = 2,
                                       .dims = 3,
                                       .images = {2, 3},
                                       .spatial = {100},
                                       .layout = layout,
                                       .x = huge});
}

static double huge_gradient(const struct sample *sample)
{
    return 1e35 * (2 + sample->noise);
}

static void sums_of_gradients_may_pass_it_too(struct rank *self)
{
    FOR_EACH_LAYOUT (layout)
        check(self, (struct trial){.parameter_dtype = SYNCBN_FLOAT64,
                                   .channels = 2,
                                   .dims = 3,
                                   .images = {2, 3},
                                   .spatial = {20000},
                                   .layout = layout,
                                   .grad_y = huge_gradient});
}

/* Values that repeat round the same way every time, which a plain sum in fp32 would pile up. */
static double hard_on_a_long_walk(const struct sample *sample)
{
    double place = (double)sample->index / (double)sample->count;
    switch (sample->channel) {
    case 0:
        return sample->noise > 0 ? 0.1 : 0.7;
    case 1:
        return 1e4 * place + sample->noise;
    case 2:
        return sample->index < 1000 ? 3e3 : sample->noise;
    default:
        return 1e6 + (sample->noise > 2.5);
    }
}

static double a_third(const struct sample *sample)
{
    return 1 / 3.0;
}

static void millions_of_values_for_each_block_cost_no_precision(struct rank *self)
{
    setenv("CUDA_SIM_MULTIPROCESSORS", "1", 1);
    FOR_EACH_LAYOUT (layout)
        check(self, (struct trial){.channels = 4,
                                   .dims = 3,
                                   .images = {1},
                                   .spatial = {1 << 21},
                                   .layout = layout,
                                   .x = hard_on_a_long_walk,
                                   .grad_y = a_third});
}

static void half_precision_counts_past_its_own_range(struct rank *self)
{
    for (syncbn_dtype dtype = SYNCBN_FLOAT16; dtype <= SYNCBN_BFLOAT16; dtype++)
        FOR_EACH_LAYOUT (layout)
            check(self, (struct trial){.dtype = dtype,
                                       .running_dtype = SYNCBN_FLOAT64,
                                       .channels = 2,
                                       .dims = 4,
                                       .images = {3, 2},
                                       .spatial = {181, 183},
                                       .layout = layout});
}

static void a_value_that_is_not_finite_shows_on_every_rank(struct rank *self)
{
    static const struct poison poisons[] = {
        {INFINITY, 0}, {-INFINITY, 8}, {NAN, 41}, {INFINITY, 27}};
    FOR_EACH_DTYPE (dtype) {
        for (int i = 0; i < 2 * COUNT_OF(poisons); i++) {
            struct trial trial = {.dtype = dtype,
                                  .channels = 3,
                                  .dims = 3,
                                  .images = {2, 1, 0},
                                  .spatial = {21},
                                  .layout = i % 2,
                                  .relu = i % 3,
                                  .x = poisoned,
                                  .argument = &poisons[i / 2]};
            struct results results = trial_run(self->group, device, &trial);
            for (int64_t element = 0; element < results.elements; element++)
                EXPECT((element / 21 % 3 == 1) == !isfinite(results.y[element]));
            EXPECT(results.running_mean[1] == 0 && results.running_var[1] == 1);
            results_free(&results);

            trial.eval = true;
            check(self, trial);
            trial.eval = trial.relu = false;
            trial.grad_y = poisoned;
            trial.x = NULL;
            check(self, trial);
        }
    }
}

const struct scenario scenarios_of_precision[] = {
    SCENARIO(a_constant_channel_gives_exactly_the_bias, 3),
    SCENARIO(a_mean_far_from_zero_costs_no_precision, 2),
    SCENARIO(an_outlier_in_any_position_costs_no_precision, 2),
    SCENARIO(squares_may_pass_the_range_of_fp32, 2),
    SCENARIO(sums_of_gradients_may_pass_it_too, 2),
    SCENARIO(millions_of_values_for_each_block_cost_no_precision, 1),
    SCENARIO(half_precision_counts_past_its_own_range, 2),
    SCENARIO(a_value_that_is_not_finite_shows_on_every_rank, 3),
    {0},
};
