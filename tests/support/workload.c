#include "tests/support/workload.h"

#include "tests/support/process.h"
#include "tests/support/random.h"

#include <string.h>

enum { CHANNELS_CHECKED = 5 };

static int width_at(int step)
{
    static const int widths[] = {64, 1, 256, 3, 37, 2048, 256, 512, 7, 64, 4999};
    return step % 97 == 13 ? SYNCBN_MAX_CHANNELS : widths[step % COUNT_OF(widths)];
}

/* Now and then a rank is empty, and at times all are. */
static uint64_t count_of(int step, int rank)
{
    return step % 29 == 7 || (step + rank) % 5 == 0 ? 0 : 2 + (step * 7 + rank * 1009) % 5000;
}

static double value_of(int step, int rank, int channel, int array)
{
    uint32_t mixed = (((step * 257U + rank) * 65537U + channel) * 3U + array) * 2654435761U;
    return (mixed >> 8) / 16777216.0 + 0.1;
}

static void check_sums(int step, int size, int channel, const double *sum, const double *dot)
{
    long double sums[2] = {0};
    for (int rank = 0; rank < size; rank++)
        for (int array = 0; array < 2; array++)
            sums[array] += value_of(step, rank, channel, array);
    EXPECT_NEAR(sum[channel], sums[0], 1e-12);
    EXPECT_NEAR(dot[channel], sums[1], 1e-12);
}

/* A rank's values have array 0 as their mean, beyond a large shift, and array 1 as their variance.
 */
static void check_moments(int step, int size, int channel, const syncbn_stats *global)
{
    long double sum = 0, squares = 0, count = 0;
    for (int rank = 0; rank < size; rank++) {
        long double n = count_of(step, rank), mean = rank + value_of(step, rank, channel, 0);
        count += n;
        sum += n * mean;
        squares += n * (value_of(step, rank, channel, 1) + mean * mean);
    }
    EXPECT(global->count == count);
    long double mean = count > 0 ? sum / count : 0,
                variance = count > 0 ? squares / count - mean * mean : 0;
    EXPECT_NEAR(global->mean[channel], count > 0 ? 1000 + mean : 0, 1e-10);
    EXPECT_NEAR(global->invstd[channel] * sqrtl(variance + 1e-5L), 1, 1e-10);
}

uint32_t workload_step(syncbn_group *group, int step, uint32_t hash)
{
    static double first[SYNCBN_MAX_CHANNELS], second[SYNCBN_MAX_CHANNELS],
        shift[SYNCBN_MAX_CHANNELS];
    int rank = syncbn_rank(group), size = syncbn_size(group), channels = width_at(step);
    uint64_t count = count_of(step, rank);
    bool sums = step % 3 == 2;
    for (int c = 0; c < channels; c++) {
        double a = value_of(step, rank, c, 0), b = value_of(step, rank, c, 1);
        first[c] = sums ? a : (double)count * a;
        second[c] = sums ? b : (double)count * (b + a * a);
        shift[c] = 1000 + rank;
    }
    const char *layer = TEXT("layer%d", step);
    syncbn_stats global = {.mean = first, .invstd = second};
    if (sums)
        EXPECT_OK(syncbn_sum(group, layer, &(syncbn_sums){channels, count, first, second},
                             &(syncbn_totals){0, first, second}));
    else
        EXPECT_OK(syncbn_reduce(
            group, layer, &(syncbn_moments){channels, count, first, second, shift}, 1e-5, &global));
    for (int i = 0; i < CHANNELS_CHECKED; i++) {
        int channel = (channels - 1) * i / (CHANNELS_CHECKED - 1);
        if (sums)
            check_sums(step, size, channel, first, second);
        else
            check_moments(step, size, channel, &global);
    }
    for (int c = 0; c < channels; c++) {
        uint32_t words[4];
        memcpy(words, &first[c], sizeof *first);
        memcpy(words + 2, &second[c], sizeof *second);
        for (int i = 0; i < COUNT_OF(words); i++)
            hash = (hash ^ words[i]) * 16777619U;
    }
    return hash;
}

void workload_run(struct rank *self)
{
    const struct workload *workload = self->job->argument;
    struct random random = random_from(workload->delay_seed * 1000 + self->rank);
    uint32_t hash = 0;
    for (int step = 0; step < workload->steps; step++) {
        if (workload->delay_seed && random_below(&random, 4 * self->job->size) == 0)
            sleep_seconds(0.004 * random_uniform(&random));
        hash = workload_step(self->group, step, hash);
    }
    self->job->numbers[self->rank] = hash;
    job_reach(self->job, 0);
}

uint32_t workload_finish(struct job *job)
{
    for (int rank = 0; rank < job->size; rank++) {
        EXPECT(wait_for_child(job->pids[rank]) == 0);
        job->pids[rank] = 0;
        EXPECT(job->numbers[rank] == job->numbers[0]);
    }
    uint32_t hash = (uint32_t)job->numbers[0];
    EXPECT(job_finish(job));
    return hash;
}
