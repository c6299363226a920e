/* How an exchange grows, and what a polling worker costs those that share its cores. */
#include "proto/atomic.h"
#include "proto/clock.h"
#include "tests/bench/bench.h"
#include "tests/bench/exchanger.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/process.h"

#include <sched.h>
#include <signal.h>
#include <sys/param.h>
#include <unistd.h>

struct size {
    int ranks, channels;
    struct side *times;
};

enum milestone { MEASURED, RELEASED, MET };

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

static void compute(long steps)
{
    for (volatile long left = steps; left > 0;)
        left = left - 1;
}

static long steps_a_microsecond;

/* Trainers on every core, with a layer every so often. Without the exchange they meet at a bare
 * counter, since waiting for the slowest is not the worker's doing. */
struct neighbourhood {
    int layer_microseconds;
    bool exchanges;
};

enum { LAYERS_MICROSECONDS = 100000 };

static void train(struct rank *self)
{
    const struct neighbourhood *setting = self->job->argument;
    struct exchanger own = exchanger_create(self->group, 256);
    exchanger_reduce(&own);
    double started = now_seconds();
    for (int layer = 0; layer < LAYERS_MICROSECONDS / setting->layer_microseconds; layer++) {
        compute(steps_a_microsecond * setting->layer_microseconds);
        job_reach(self->job, MET);
        if (setting->exchanges)
            exchanger_reduce(&own);
        while (sbn_load(&self->job->milestones[MET]) < (layer + 1) * self->job->size)
            sched_yield();
    }
    self->job->numbers[self->rank] = (now_seconds() - started) * 1e6;
    exchanger_reduce(&own);
    exchanger_free(&own);
    job_reach(self->job, MEASURED);
}

static int count_cores(void)
{
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    return MIN(CPU_COUNT(&cores), JOB_MAX_RANKS);
}

static double time_trainers(struct neighbourhood setting)
{
    struct job *job = job_create(count_cores(), &setting);
    job_start(job, train);
    job_await(job, MEASURED, job->size);
    double slowest = 0;
    for (int rank = 0; rank < job->size; rank++)
        slowest = fmax(slowest, job->numbers[rank]);
    EXPECT(job_finish(job));
    return slowest;
}

/* As for a GPU's graph: the host sleeps, and the worker never does. */
static void post_now_and_then(struct rank *self)
{
    struct exchanger own = exchanger_create(self->group, 256);
    job_reach(self->job, MEASURED);
    while (!sbn_load(&self->job->milestones[RELEASED])) {
        exchanger_reduce(&own);
        sleep_seconds(0.0005);
    }
    exchanger_free(&own);
}

static double time_loaders(void)
{
    pid_t loaders[JOB_MAX_RANKS];
    int cores = count_cores();
    double started = now_seconds();
    for (int i = 0; i < cores; i++) {
        loaders[i] = fork_child();
        if (loaders[i] == 0) {
            compute(steps_a_microsecond * LAYERS_MICROSECONDS);
            _exit(0);
        }
    }
    for (int i = 0; i < cores; i++)
        EXPECT(wait_for_child(loaders[i]) == 0);
    return (now_seconds() - started) * 1e6;
}

bool bench_neighbours(void)
{
    enum { ROUNDS = 21, CALIBRATION = 50000000 };
    const char *work = "Busy cores", *beside = "the same work with no worker";
    double started = now_seconds();
    compute(CALIBRATION);
    steps_a_microsecond = lround(CALIBRATION / ((now_seconds() - started) * 1e6));
    for (int gap = 250; gap <= 4000; gap *= 4) {
        struct comparison *times = comparison_create();
        for (int round = 0; round < ROUNDS; round++)
            comparison_add(times, time_trainers((struct neighbourhood){gap, true}),
                           time_trainers((struct neighbourhood){gap, false}));
        comparison_finish(
            times, &(struct row){work, TEXT("trainers, a layer every %d us", gap), beside, 1.05});
    }
    struct comparison *times = comparison_create();
    for (int round = 0; round < ROUNDS; round++) {
        double alone = time_loaders();
        struct job *job = job_create(1, NULL);
        job_start(job, post_now_and_then);
        job_await(job, MEASURED, 1);
        comparison_add(times, time_loaders(), alone);
        job_reach(job, RELEASED);
        EXPECT(job_finish(job));
    }
    comparison_finish(times, &(struct row){work, "data loaders, the worker polling", beside, 1.05});
    return true;
}
