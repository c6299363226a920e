/* A rank under mpirun that uses syncbn_reduce and MPI_Allreduce in turn, on the same bytes. */
#include "proto/clock.h"
#include "tests/bench/bench.h"
#include "tests/support/expect.h"

#include <mpi.h>
#include <stdio.h>

enum { CHANNELS = 256, ROUNDS = 21, WARM_UP = 100, TIMED = 500 };

static syncbn_group *group;
static double local[2 * CHANNELS + 1], global[2 * CHANNELS + 1];

static void through_syncbn(void)
{
    syncbn_moments moments = {CHANNELS, 2, local, local + CHANNELS, NULL};
    syncbn_stats stats = {0, global, global + CHANNELS, NULL};
    EXPECT_OK(syncbn_reduce(group, "layer1.0.bn1", &moments, 0, &stats));
    EXPECT(stats.mean[0] == 2 && stats.invstd[CHANNELS - 1] == 1);
}

static void through_mpi(void)
{
    MPI_Allreduce(local, global, COUNT_OF(local), MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    EXPECT(global[0] == 4 * syncbn_size(group));
}

static double microseconds_each(void (*exchange)(void))
{
    for (int step = 0; step < WARM_UP; step++)
        exchange();
    uint64_t started = sbn_now();
    for (int step = 0; step < TIMED; step++)
        exchange();
    return sbn_seconds(sbn_now() - started) * 1e6 / TIMED;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    EXPECT_OK(syncbn_join_env(&group));
    for (int c = 0; c < CHANNELS; c++) {
        local[c] = 4;
        local[CHANNELS + c] = 10;
    }
    struct comparison comparison = {0};
    for (int round = 0; round < ROUNDS; round++) {
        double ours = microseconds_each(through_syncbn);
        /* Until the workers sleep, they would compete with MPI. */
        sbn_sleep(5 * SBN_MILLISECOND);
        comparison_add(&comparison, ours, microseconds_each(through_mpi));
    }
    double ratio = comparison_ratio(&comparison);
    if (syncbn_rank(group) == 0)
        printf("%9.2f  %11.2f  %5.2f  %s\n", median(comparison.subject, ROUNDS),
               median(comparison.floor, ROUNDS), ratio, verdict(ratio, 1));
    syncbn_leave(group);
    return MPI_Finalize();
}
