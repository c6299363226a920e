/* Wide, published, random and repeated layers. */
#include "tests/system/values/scenarios.h"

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

const struct scenario scenarios_of_whole_layers[] = {
    SCENARIO(the_widest_layer_works, 2),
    SCENARIO(uneven_batches_match_a_published_run, 4),
    SCENARIO(random_layers_match_the_oracle, 1),
    SCENARIO(random_layers_match_the_oracle, 2),
    SCENARIO(random_layers_match_the_oracle, 3),
    SCENARIO(every_run_gives_the_same_bits, 4),
    {0},
};
