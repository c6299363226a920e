/* The exchange as a GPU makes it, on an idle node and beside data loaders. The thread that imitates
 * the GPU has one core to itself, as a GPU needs none. The daemon has the others, each with a
 * loader on it. */
#include "tests/bench/bench.h"
#include "tests/bench/cores.h"
#include "tests/bench/imitation.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/random.h"

#include <unistd.h>

enum { ROUNDS = 5, CHANNELS = 256, LAYERS = 106, STEPS = 500 };

struct pace {
    const char *name;
    double gap, jitter; /* the mean, in microseconds, and the share by which steps differ */
};

static const struct pace *pace;
static struct random jitters;

/* Returns the microseconds from the post to the reply. */
static double exchange(struct imitation *gpu, int number)
{
    const struct sbn_header layer =
        imitation_layer(SBN_OP_MOMENTS, CHANNELS, (char[]){(char)(number + 1), 0});
    uint64_t began = sbn_now();
    imitation_write(gpu, &layer, false, number);
    imitation_post(gpu);
    imitation_await(gpu);
    imitation_read(gpu, number);
    return (double)(sbn_now() - began) / 1e3;
}

/* Each layer has a gap of its own before it, from a quarter of the mean to seven quarters. */
static double take_step(struct imitation *gpu, struct side *side)
{
    double total = 0;
    struct random gaps = random_from(1);
    for (int layer = 0; layer < LAYERS; layer++) {
        double gap = pace->gap * (0.25 + 1.5 * random_uniform(&gaps)) *
                     (1 + pace->jitter * (2 * random_uniform(&jitters) - 1));
        spin_until(sbn_now() + (uint64_t)(gap * 1e3));
        double time = exchange(gpu, layer);
        total += time;
        if (side)
            side->singles[side->single_count++] = time;
    }
    return total / LAYERS;
}

/* A round lasts as long as the worker's longest pause, so that it pays for the end of one. */
static void post_as_a_gpu(struct rank *self)
{
    struct side *side = (struct side *)self->job->argument;
    keep_to_core(0);
    struct imitation gpu = imitation_begin(self->group);
    EXPECT_OK(simple_reduce(self->group, "this one rings"));
    jitters = random_from(side->count);
    for (double until = now_seconds() + 0.7; now_seconds() < until;)
        take_step(&gpu, NULL);
    double total = 0;
    int steps = 0;
    for (double until = now_seconds() + 2.05; now_seconds() < until; steps++)
        total += take_step(&gpu, steps < STEPS ? side : NULL);
    side->rounds[side->count++] = total / steps;
}

static bool add_round(const struct test_daemon *daemon, struct side *side, bool with_loaders)
{
    pid_t loaders[JOB_MAX_RANKS];
    int count = 0;
    for (int core = 1; with_loaders && core < count_cores(); core++) {
        if ((loaders[count++] = fork_child()) == 0) {
            keep_to_core(core);
            spin_until(SBN_NEVER);
        }
    }
    struct job *job = job_create(1, side);
    job->sockets[0] = daemon->socket;
    job_start(job, post_as_a_gpu);
    bool succeeded = job_finish(job);
    while (count-- > 0) {
        kill_and_await(loaders[count]);
        wait_for_child(loaders[count]);
    }
    return succeeded;
}

bool bench_silent_posts(void)
{
    static const struct pace paces[] = {{"back to back", 0, 0},
                                        {"40 us apart, 2% jitter", 40, 0.02},
                                        {"120 us apart, 2% jitter", 120, 0.02},
                                        {"500 us apart, 2% jitter", 500, 0.02},
                                        {"120 us apart, 30% jitter", 120, 0.3}};
    struct test_daemon daemon = {0};
    daemon_set_up(&daemon);
    daemon.prepare = leave_the_first_core;
    daemon_launch(&daemon);
    bool succeeded = true;
    for (pace = paces; pace < paces + COUNT_OF(paces); pace++) {
        struct comparison *times = comparison_create();
        for (int round = 0; round < ROUNDS && succeeded; round++)
            succeeded =
                add_round(&daemon, &times->theirs, false) && add_round(&daemon, &times->ours, true);
        const struct row row = {"Mean exchange of a thread that posts as a GPU, with loaders",
                                pace->name, "idle cores", 3};
        comparison_finish(times, succeeded ? &row : NULL);
    }
    return daemon_tear_down(&daemon) && succeeded;
}
