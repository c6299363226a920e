/* Counts, running statistics and empty batches. */
#include "tests/system/values/scenarios.h"

#include <float.h>

static double listed_x(const struct sample *sample)
{
    const double(*values)[4] = sample->argument;
    return values[sample->rank][sample->index];
}

static double first_value_only(const struct sample *sample)
{
    return sample->rank == 0 && sample->index == 0;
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

const struct scenario scenarios_of_statistics[] = {
    SCENARIO(ranks_weigh_by_their_counts, 2),
    SCENARIO(one_value_a_rank_is_enough, 2),
    SCENARIO(empty_ranks_count_as_absent, 3),
    SCENARIO(a_batch_that_is_empty_everywhere_changes_nothing, 2),
    SCENARIO(one_value_in_the_whole_group_is_an_error, 2),
    SCENARIO(a_cumulative_average_weighs_batches_alike, 2),
    SCENARIO(running_statistics_stop_at_their_largest_value, 2),
    {0},
};
