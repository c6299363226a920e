/* The layer's results, from real processes and the real daemon, for every placement that the
 * program is linked with. Every trial is also checked in full against the oracle. */
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/small_layer.h"
#include "tests/support/trial.h"
#include "tests/support/unit.h"

#include <float.h>
#include <stdlib.h>

static const struct placement *placement;
static const struct device *device;

#define FOR_EACH_DTYPE(dtype)                                                                      \
    for (syncbn_dtype dtype = SYNCBN_FLOAT32; (dtype) <= SYNCBN_BFLOAT16; (dtype)++)
#define FOR_EACH_LAYOUT(layout)                                                                    \
    for (syncbn_layout layout = SYNCBN_CHANNELS_FIRST; (layout) <= SYNCBN_CHANNELS_LAST; (layout)++)
#define FOR_EACH_ACTIVATION(activation)                                                            \
    for (syncbn_activation activation = SYNCBN_RELU; (activation) <= SYNCBN_HARDSWISH;             \
         (activation)++)

static void check(const struct rank *self, struct trial trial)
{
    trial_check(self->group, device, &trial);
}

static double listed_x(const struct sample *sample)
{
    const double(*values)[4] = sample->argument;
    return values[sample->rank][sample->index];
}

static double first_value_only(const struct sample *sample)
{
    return sample->rank == 0 && sample->index == 0;
}

static double one(const struct sample *sample)
{
    return 1;
}

static void ranks_weigh_by_their_counts(struct rank *self)
{
    static const double x[2][4] = {{1, 2, 3}, {10}};
    static const double y[2][4] = {{-0.8485, -0.5657, -0.2828}, {1.6971}};
    static const double grad_x[2][4] = {{0.1612, -0.1047, -0.0877}, {0.0311}};
    struct trial trial = {.channels = 1,
                          .images = {3, 1},
                          .no_weight = true,
                          .no_bias = true,
                          .x = listed_x,
                          .grad_y = first_value_only,
                          .argument = x};
    struct results results = trial_run(self->group, device, &trial);
    EXPECT_NEAR(results.saved[0], 4, 1e-12);
    EXPECT_NEAR(results.saved[1], 1 / sqrt(12.5 + 1e-5), 1e-12);
    EXPECT_NEAR(results.running_mean[0], 0.4, 1e-7);
    EXPECT_NEAR(results.running_var[0], 2.5667, 5e-5);
    for (int i = 0; i < results.elements; i++) {
        EXPECT_NEAR(results.y[i], y[self->rank][i], 5e-5);
        EXPECT_NEAR(results.grad_x[i], grad_x[self->rank][i], 5e-5);
    }
    results_free(&results);
}

static void one_value_a_rank_is_enough(struct rank *self)
{
    static const double x[2][4] = {{0}, {2}};
    struct trial trial = {.channels = 1,
                          .images = {1, 1},
                          .no_weight = true,
                          .no_bias = true,
                          .x = listed_x,
                          .argument = x};
    struct results results = trial_run(self->group, device, &trial);
    EXPECT_NEAR(results.y[0], self->rank ? 0.999995 : -0.999995, 2e-7);
    EXPECT_NEAR(results.running_var[0], 1.1, 1e-7);
    results_free(&results);
}

static void empty_ranks_count_as_absent(struct rank *self)
{
    FOR_EACH_DTYPE (dtype) {
        for (int present = 1; present < 7; present++) {
            struct trial trial = {
                .dtype = dtype, .channels = 5, .dims = 3, .spatial = {7}, .layout = present % 2};
            for (int rank = 0; rank < 3; rank++)
                trial.images[rank] = present >> rank & 1 ? rank + 1 : 0;
            struct results results = trial_run(self->group, device, &trial);
            for (int c = 0; c < trial.channels && !trial.images[self->rank]; c++)
                EXPECT(results.grad_weight[c] == 0 && results.grad_bias[c] == 0);
            results_free(&results);
        }
    }
}

static void a_batch_that_is_empty_everywhere_changes_nothing(struct rank *self)
{
    const struct trial no_images = {.channels = 3, .dims = 4, .spatial = {2, 2}};
    const struct trial no_width = {
        .channels = 3, .dims = 4, .images = {2, 3}, .spatial = {2, 0}, .relu = true};
    for (int i = 0; i < 2; i++) {
        struct results results = trial_run(self->group, device, i ? &no_width : &no_images);
        for (int c = 0; c < 3; c++) {
            EXPECT(results.running_mean[c] == 0 && results.running_var[c] == 1);
            EXPECT(results.grad_weight[c] == 0 && results.grad_bias[c] == 0);
        }
        results_free(&results);
    }
}

static void one_value_in_the_whole_group_is_an_error(struct rank *self)
{
    check(self, (struct trial){.channels = 1, .images = {1, 1}});
    struct small_layer small = small_layer_create(device);
    EXPECT_ERROR(small_layer_forward(self->group, &small, self->rank, 7), SYNCBN_ERR_TOO_FEW,
                 "more than one value a channel", "\"small\"");
    small_layer_finish(&small, 0, 1, 0);
}

static void a_cumulative_average_weighs_batches_alike(struct rank *self)
{
    struct small_layer small = small_layer_create(device);
    small.layer.momentum = SYNCBN_CUMULATIVE;
    EXPECT_OK(small_layer_forward(self->group, &small, 1, self->rank ? 2 : 0));
    EXPECT_OK(small_layer_forward(self->group, &small, 1, self->rank ? 5 : 1));
    small_layer_finish(&small, 2, (2 + 8) / 2.0, 2);
}

static void running_statistics_stop_at_their_largest_value(struct rank *self)
{
    static const struct {
        syncbn_dtype dtype;
        double largest;
    } kinds[] = {{SYNCBN_FLOAT16, 65504}, {SYNCBN_BFLOAT16, 0x1.fep127}, {SYNCBN_FLOAT32, FLT_MAX}};
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        struct small_layer small = small_layer_create(device);
        struct tensor mean = vector_create(device, kinds[i].dtype, 1, (double[]){0});
        struct tensor variance = vector_create(device, kinds[i].dtype, 1, (double[]){1});
        small.layer.running_dtype = kinds[i].dtype;
        small.layer.running_mean = tensor_data(&mean);
        small.layer.running_var = tensor_data(&variance);
        EXPECT_OK(small_layer_forward(self->group, &small, 1, self->rank ? -1e60 : 0));
        double *low = tensor_read(&mean), *high = tensor_read(&variance);
        EXPECT(*low == -kinds[i].largest && *high == kinds[i].largest);
        free(low);
        free(high);
        tensor_free(&mean);
        tensor_free(&variance);
        small_layer_finish(&small, 0, 1, 1);
    }
}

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

struct poison {
    double value;
    int64_t index;
};

static double poisoned(const struct sample *sample)
{
    const struct poison *poison = sample->argument;
    return sample->rank == 0 && sample->channel == 1 && sample->index == poison->index
               ? poison->value
               : sample->noise;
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

static void every_activation_works_with_every_gate(struct rank *self)
{
    FOR_EACH_ACTIVATION (activation) {
        FOR_EACH_DTYPE (dtype) {
            for (int form = 0; form < 16; form++) {
                check(self, (struct trial){.seed = form,
                                           .dtype = dtype,
                                           .channels = form & 1 ? form & 2 ? 24 : 21 : 3,
                                           .dims = 3,
                                           .images = {2, 1},
                                           .spatial = {form & 1 ? 7 + dtype : 68 + dtype},
                                           .layout = form & 1,
                                           .residual = form & 2,
                                           .backward_gets_y = form & 4,
                                           .eval = form & 8,
                                           .activation = activation,
                                           .negative_slope = 0.1});
            }
        }
    }
}

static void an_output_may_be_any_input(struct rank *self)
{
    for (enum alias first = APART; first <= OVER_GRAD_Y; first++) {
        for (enum alias second = APART; second <= OVER_GRAD_Y; second++) {
            for (int form = 0; form < 6; form++) {
                check(self, (struct trial){
                                .dtype = SYNCBN_FLOAT32 + (first + second + form) % 4,
                                .channels = 11,
                                .dims = 3,
                                .images = {2, 1},
                                .spatial = {19},
                                .layout = self->rank,
                                .alias = {[Y] = first, [GRAD_X] = first, [GRAD_RESIDUAL] = second},
                                .residual = form % 3 || second != APART,
                                .activation = form < 2 ? SYNCBN_RELU6 : SYNCBN_SILU + form % 3,
                                .backward_gets_y = form == 1});
            }
        }
    }
}

static void a_caller_may_bring_its_own_transforms(struct rank *self)
{
    FOR_EACH_DTYPE (dtype) {
        for (int present = 0; present < 4; present++) {
            check(self, (struct trial){.dtype = dtype,
                                       .channels = 37,
                                       .dims = 3,
                                       .images = {present & 1 ? 3 : 0, present & 2},
                                       .spatial = {10},
                                       .layout = dtype % 2,
                                       .activation = (dtype + present) % 2 ? SYNCBN_SILU : 0,
                                       .no_y = true,
                                       .no_grad_x = self->rank == 0,
                                       .no_parameter_gradients = dtype > 2,
                                       .coefficients = true,
                                       .recomputes = present == 1,
                                       .earlier = dtype != 2});
        }
    }
}

/* Each shape takes another way through the kernels: planes that are whole packs, long or short, and
 * rows that are whole packs, odd or folded. */
static void padding_reaches_no_result(struct rank *self)
{
    static const struct {
        syncbn_layout layout;
        int channels;
        int64_t images, length;
    } shapes[] = {{SYNCBN_CHANNELS_FIRST, 5, 3, 64},  {SYNCBN_CHANNELS_FIRST, 2, 2, 1301},
                  {SYNCBN_CHANNELS_FIRST, 8, 17, 13}, {SYNCBN_CHANNELS_LAST, 32, 3, 21},
                  {SYNCBN_CHANNELS_LAST, 261, 2, 9},  {SYNCBN_CHANNELS_LAST, 3, 4, 40}};
    int turn = 0;
    FOR_EACH_DTYPE (dtype) {
        for (int i = 0; i < COUNT_OF(shapes); i++) {
            for (enum mask_kind kind = PADDED; kind < MASK_KINDS; kind++, turn++) {
                check(self, (struct trial){.dtype = dtype,
                                           .channels = shapes[i].channels,
                                           .dims = 3,
                                           .images = {shapes[i].images, shapes[i].images - 1},
                                           .spatial = {shapes[i].length},
                                           .layout = shapes[i].layout,
                                           .masks = {kind, turn % 7 % MASK_KINDS},
                                           .activation = turn % 2 ? turn % 7 : SYNCBN_IDENTITY,
                                           .residual = turn % 4 == 1,
                                           .eval = turn % 11 == 0});
            }
        }
    }
}

static double far_from_zero(const struct sample *sample)
{
    return 1e6 + sample->noise;
}

static void a_masked_channel_is_summed_about_a_valid_value(struct rank *self)
{
    for (syncbn_dtype dtype = SYNCBN_FLOAT32; dtype <= SYNCBN_FLOAT64; dtype++)
        for (syncbn_layout layout = 0; layout <= SYNCBN_CHANNELS_LAST; layout++)
            check(self, (struct trial){.dtype = dtype,
                                       .channels = 2,
                                       .dims = 3,
                                       .images = {1, 2},
                                       .spatial = {33001},
                                       .layout = layout,
                                       .masks = {SPARSE, PADDED},
                                       .x = far_from_zero});
}

static double zero(const struct sample *sample)
{
    return 0;
}

/* With a constant x and no bias, the activation's input is exactly the residual. */
static struct trial activation_of(double (*input)(const struct sample *), int count,
                                  syncbn_activation activation, syncbn_dtype dtype)
{
    return (struct trial){.dtype = dtype,
                          .channels = 1,
                          .images = {count},
                          .no_weight = true,
                          .no_bias = true,
                          .no_grad_x = true,
                          .residual = true,
                          .activation = activation,
                          .negative_slope = 0.25,
                          .x = zero,
                          .grad_y = one,
                          .residual_value = input};
}

static double corners(const struct sample *sample)
{
    return 3.0 * (double)(sample->index - 1);
}

static void a_corner_has_the_gradient_that_pytorch_gives_it(struct rank *self)
{
    static const double at_corners[][4] = {[SYNCBN_RELU] = {0, 0, 1, 1},
                                           [SYNCBN_RELU6] = {0, 0, 1, 0},
                                           [SYNCBN_LEAKY_RELU] = {0.25, 0.25, 1, 1},
                                           [SYNCBN_HARDSWISH] = {0, 0.5, 1, 1}};
    FOR_EACH_ACTIVATION (activation) {
        if (activation == SYNCBN_SILU || activation == SYNCBN_GELU)
            continue;
        FOR_EACH_DTYPE (dtype) {
            struct trial trial = activation_of(corners, 4, activation, dtype);
            struct results results = trial_run(self->group, device, &trial);
            for (int i = 0; i < 4; i++)
                EXPECT(results.grad_residual[i] == at_corners[activation][i]);
            results_free(&results);
        }
    }
}

/* Closely from -20 to 20, and then both signs of every power of 2 that fp32 has. */
static double whole_range(const struct sample *sample)
{
    int beyond = (int)sample->index - 4000;
    return beyond < 0 ? (beyond + 2000 + sample->noise) / 100
                      : ldexp(beyond % 2 ? 1 : -1, beyond / 2 - 149);
}

static void activations_are_precise_over_the_whole_range(struct rank *self)
{
    FOR_EACH_ACTIVATION (activation) {
        check(self, activation_of(whole_range, 4554, activation, SYNCBN_FLOAT32));
        check(self, activation_of(whole_range, 4554, activation, SYNCBN_FLOAT64));
    }
}

static void both_passes_see_the_same_side_of_a_corner(struct rank *self)
{
    for (int form = 0; form < 8; form++) {
        struct trial trial = {.dtype = form & 1 ? SYNCBN_FLOAT64 : SYNCBN_FLOAT32,
                              .channels = 20,
                              .dims = 3,
                              .images = {2, 1},
                              .spatial = {45},
                              .layout = form >> 1 & 1,
                              .eval = form & 4,
                              .residual = true,
                              .residual_cancels = true,
                              .activation = SYNCBN_RELU,
                              .grad_y = one};
        struct results results = trial_run(self->group, device, &trial);
        for (int64_t i = 0; i < results.elements; i++)
            EXPECT(results.grad_residual[i] == (results.y[i] > 0));
        results_free(&results);
    }
}

static void activations_pass_on_what_is_not_finite(struct rank *self)
{
    static const struct poison poisons[] = {{INFINITY, 0}, {-INFINITY, 8}, {NAN, 41}};
    FOR_EACH_ACTIVATION (activation) {
        for (int form = 0; form < 18; form++) {
            int where = form / 3 % 3;
            check(self, (struct trial){.seed = form,
                                       .dtype = SYNCBN_FLOAT32 + (activation + form) % 4,
                                       .channels = 3,
                                       .dims = 3,
                                       .images = {2, 1},
                                       .spatial = {21},
                                       .layout = form % 2,
                                       .eval = form >= 9,
                                       .residual = where == 2,
                                       .activation = activation,
                                       .negative_slope = 0.1,
                                       .x = where == 0 ? poisoned : NULL,
                                       .grad_y = where == 1 ? poisoned : NULL,
                                       .residual_value = poisoned,
                                       .argument = &poisons[form % 3]});
        }
    }
}

static void the_widest_layer_works(struct rank *self)
{
    check(self, (struct trial){
                    .dtype = SYNCBN_FLOAT16, .channels = SYNCBN_MAX_CHANNELS, .images = {2, 1}});
    check(self, (struct trial){
                    .channels = SYNCBN_MAX_CHANNELS, .dims = 3, .images = {1, 1}, .spatial = {2}});
}

/* The moments of a published run on four GPUs, in which rank 0's images were scaled by 100. */
static double published(const struct sample *sample)
{
    static const double means[2][6] = {{0.710, 0.012, 0.002, -0.112, -0.646, -0.910},
                                       {-0.049, -0.144, -0.156, -0.099, 0.168, -0.180}};
    static const double variances[2][6] = {
        {2756.405, 2174.357, 2779.197, 3238.449, 3364.835, 3478.750},
        {0.276, 0.211, 0.270, 0.317, 0.325, 0.348}};
    double biased = variances[sample->rank > 0][sample->channel] * (1 - 1 / (double)sample->count);
    return means[sample->rank > 0][sample->channel] + sqrt(biased) * (sample->index % 2 ? 1 : -1);
}

static void uneven_batches_match_a_published_run(struct rank *self)
{
    static const double means[] = {0.0255, -0.0082, -0.0093, -0.0104, -0.0158, -0.0472};
    static const double variances[] = {111.1794, 87.8819, 112.0774, 130.4485, 135.5200, 140.0746};
    struct trial trial = {.channels = 6,
                          .dims = 4,
                          .images = {16, 8, 8, 8},
                          .spatial = {24, 24},
                          .x = published,
                          .grad_y = one};
    struct results results = trial_run(self->group, device, &trial);
    for (int c = 0; c < 6; c++) {
        EXPECT_NEAR(results.running_mean[c], means[c], 1e-4);
        EXPECT_NEAR(results.running_var[c], variances[c], 2e-4);
    }
    /* With the outputs' sum as the loss, nothing flows back to the layer before. */
    for (int64_t i = 0; i < results.elements; i++)
        EXPECT_NEAR(results.grad_x[i], 0, 1e-8);
    results_free(&results);
}

static void random_layers_match_the_oracle(struct rank *self)
{
    int size = self->job->size;
    for (uint32_t seed = 1000 * size; seed < 1000U * size + 100; seed++)
        check(self, random_trial(seed, self->rank, size));
}

static void every_run_gives_the_same_bits(struct rank *self)
{
    struct random delays = random_from(self->job->pids[self->rank]);
    FOR_EACH_LAYOUT (layout) {
        struct trial trial = {.dtype = layout ? SYNCBN_FLOAT64 : SYNCBN_FLOAT32,
                              .channels = 6,
                              .dims = 3,
                              .images = {3, 1, 4, 2},
                              .spatial = {2496},
                              .layout = layout};
        uint32_t first = trial_check(self->group, device, &trial);
        /* Whoever comes first, and wherever the tensors lie. */
        for (int run = 1; run < 6; run++) {
            trial.lead[X] = run;
            sleep_seconds(random_uniform(&delays) * 0.02);
            EXPECT(trial_check(self->group, device, &trial) == first);
        }
    }
}

struct scenario {
    const char *name;
    rank_main *main;
    int ranks;
};
#define SCENARIO(main, ranks)                                                                      \
    {                                                                                              \
#main, main, ranks                                                                         \
    }

static const struct scenario scenarios[] = {
    SCENARIO(ranks_weigh_by_their_counts, 2),
    SCENARIO(one_value_a_rank_is_enough, 2),
    SCENARIO(empty_ranks_count_as_absent, 3),
    SCENARIO(a_batch_that_is_empty_everywhere_changes_nothing, 2),
    SCENARIO(one_value_in_the_whole_group_is_an_error, 2),
    SCENARIO(a_cumulative_average_weighs_batches_alike, 2),
    SCENARIO(running_statistics_stop_at_their_largest_value, 2),
    SCENARIO(a_constant_channel_gives_exactly_the_bias, 3),
    SCENARIO(a_mean_far_from_zero_costs_no_precision, 2),
    SCENARIO(an_outlier_in_any_position_costs_no_precision, 2),
    SCENARIO(squares_may_pass_the_range_of_fp32, 2),
    SCENARIO(sums_of_gradients_may_pass_it_too, 2),
    SCENARIO(millions_of_values_for_each_block_cost_no_precision, 1),
    SCENARIO(half_precision_counts_past_its_own_range, 2),
    SCENARIO(a_value_that_is_not_finite_shows_on_every_rank, 3),
    SCENARIO(sizes_and_pointers_may_be_off_the_vector_width, 2),
    SCENARIO(each_tensor_may_have_its_own_strides, 2),
    SCENARIO(many_short_planes_work_in_every_form, 2),
    SCENARIO(padding_reaches_no_result, 2),
    SCENARIO(a_masked_channel_is_summed_about_a_valid_value, 2),
    SCENARIO(every_activation_works_with_every_gate, 2),
    SCENARIO(an_output_may_be_any_input, 2),
    SCENARIO(a_caller_may_bring_its_own_transforms, 2),
    SCENARIO(a_corner_has_the_gradient_that_pytorch_gives_it, 1),
    SCENARIO(activations_are_precise_over_the_whole_range, 1),
    SCENARIO(both_passes_see_the_same_side_of_a_corner, 2),
    SCENARIO(activations_pass_on_what_is_not_finite, 2),
    SCENARIO(the_widest_layer_works, 2),
    SCENARIO(uneven_batches_match_a_published_run, 4),
    SCENARIO(random_layers_match_the_oracle, 1),
    SCENARIO(random_layers_match_the_oracle, 2),
    SCENARIO(random_layers_match_the_oracle, 3),
    SCENARIO(every_run_gives_the_same_bits, 4),
};

static void enter_scenario(struct rank *self)
{
    const struct scenario *scenario = self->job->argument;
    device = placement->enter(placement, self->rank);
    scenario->main(self);
}

static const char *left_out = "";

static void run_scenario(void **state)
{
    const struct scenario *scenario = *state;
    if (!placement->available(placement))
        SKIP("this machine lacks that instruction set or GPU");
    if (strcmp(scenario->name, left_out) == 0)
        SKIP("the command line leaves it out");
    assert_true(run_job(scenario->ranks, enter_scenario, scenario));
}

/* The quick tier runs each scenario with one placement, and the broad tier with the others. */
static bool is_in_this_tier(int scenario, int index)
{
    int placements = 0;
    while (placement_at(placements))
        placements++;
    const char *tier = getenv("TEST_TIER");
    return !tier || !*tier || (scenario % placements == index) == (strcmp(tier, "quick") == 0);
}

/* An argument names a scenario to skip. */
int main(int argc, char **argv)
{
    left_out = argc > 1 ? argv[1] : left_out;
    int failures = 0;
    for (int index = 0; placement_at(index); index++) {
        char names[COUNT_OF(scenarios)][128];
        struct CMUnitTest tests[COUNT_OF(scenarios)];
        size_t count = 0;
        for (int i = 0; i < COUNT_OF(scenarios); i++) {
            bool is_chosen = is_in_this_tier(i, index);
            placement = placement_at(index);
            format_text(names[i], sizeof names[i], "%s (%s, size %d)", scenarios[i].name,
                        placement->name, scenarios[i].ranks);
            if (is_chosen)
                tests[count++] = (struct CMUnitTest){names[i], run_scenario, daemon_start,
                                                     daemon_finish, (void *)&scenarios[i]};
            else
                printf("# deselected - %s\n", names[i]);
        }
        fflush(stdout);
        failures += _cmocka_run_group_tests(placement->name, tests, count, NULL, NULL);
    }
    return failures != 0;
}
