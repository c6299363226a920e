/* How an exchange grows with ranks and channels. */
#include "tests/bench/bench.h"
#include "tests/bench/exchanger.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/process.h"

struct size {
    int ranks, channels;
    struct side *times;
};

enum milestone { MEASURED, RELEASED };

static void exchange_a_while(struct rank *self)
{
    const struct size *size = self->job->argument;
    struct exchanger own = exchanger_create(self->group, size->channels);
    side_measure(self->rank == 0 ? size->times : &comparison_create()->ours, 200, exchanger_reduce,
                 &own);
    exchanger_free(&own);
    job_reach(self->job, MEASURED);
    job_await(self->job, RELEASED, 1);
}

/* Returns the worker's resident KiB, the segments included. */
static long measure_size(struct size size)
{
    struct job *job = job_create(size.ranks, &size);
    job_start(job, exchange_a_while);
    job_await(job, MEASURED, size.ranks);
    EVENTUALLY(json_array_size(json_at(daemon_status(), "groups")) == 1);
    long memory = proc_number((pid_t)json_number(daemon_group(), "worker_pid"), "status", "VmRSS:");
    job_reach(job, RELEASED);
    EXPECT(job_finish(job));
    return memory;
}

bool bench_scale(void)
{
    enum { RANKS = 8, CHANNELS = 2048, ROUNDS = 9 };
    static const int factors[][2] = {{10, 1}, {1, 10}};
    long memory[2][2];
    for (int i = 0; i < COUNT_OF(factors); i++) {
        struct comparison *times = comparison_create();
        struct size large = {RANKS * factors[i][0], CHANNELS * factors[i][1], &times->ours};
        for (int round = 0; round < ROUNDS; round++) {
            memory[i][0] = measure_size(large);
            memory[i][1] = measure_size((struct size){RANKS, CHANNELS, &times->theirs});
        }
        comparison_finish(times,
                          &(struct row){"Exchange at ten times the size",
                                        TEXT("%d channels, %d ranks", large.channels, large.ranks),
                                        "2048 channels and 8 ranks", 10});
    }
    printf("The worker's memory is %.1f and %.1f times the %.1f MB of that\n",
           (double)memory[0][0] / (double)memory[0][1], (double)memory[1][0] / (double)memory[1][1],
           (double)memory[0][1] / 1024);
    return true;
}
