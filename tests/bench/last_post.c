/* The worker's part of an exchange among GPUs, in words beside fenced: from the last post until
 * every rank has its reply. The worker has a core of its own, and one thread posts for all the
 * ranks. */
#include "tests/bench/bench.h"
#include "tests/bench/cores.h"
#include "tests/bench/imitated_ranks.h"

enum { ROUNDS = 21, TIMED = 100 };

static struct imitated_ranks all;

/* Returns microseconds. */
static double exchange(const struct sbn_header *layer, bool in_words, int last, uint64_t delay)
{
    imitated_ranks_write(&all, layer, in_words, last);
    for (int rank = 0; rank < all.size; rank++)
        if (rank != last)
            imitation_post(&all.imitations[rank]);
    spin_until(sbn_now() + delay);
    uint64_t began = sbn_now();
    imitation_post(&all.imitations[last]);
    imitated_ranks_await(&all);
    double time = (double)(sbn_now() - began) / 1e3;
    for (int rank = 0; rank < all.size; rank++)
        imitation_read(&all.imitations[rank], last);
    return time;
}

/* Each rank is the last in turn. */
static void add_round(struct side *side, const struct sbn_header *layer, bool in_words, int delay)
{
    double *times = side->singles + side->single_count;
    for (int turn = 0; turn < TIMED; turn++)
        times[turn] = exchange(layer, in_words, turn % all.size, delay * SBN_MICROSECOND);
    side->single_count += TIMED;
    side->rounds[side->count++] = quantile(times, TIMED, 0.5);
}

static void measure(enum sbn_operation operation, int channels, int delay)
{
    const struct sbn_header layer = imitation_layer(operation, channels, "layer1.0.bn1");
    struct comparison *times = comparison_create();
    for (int round = 0; round < ROUNDS; round++) {
        add_round(&times->ours, &layer, true, delay);
        add_round(&times->theirs, &layer, false, delay);
    }
    comparison_finish(
        times, &(struct row){TEXT("The worker's part of a %s exchange in words",
                                  operation == SBN_OP_SUMS ? "backward" : "forward"),
                             TEXT("%d channels, %d ranks, %d us late", channels, all.size, delay),
                             "the fenced exchange", 1});
}

static void post_for_all(struct rank *self)
{
    static const int widths[] = {64, 256, 2048}, delays[] = {0, 40};
    keep_to_core(0);
    imitated_ranks_join(&all, self->job, self->job->size);
    for (enum sbn_operation operation = SBN_OP_MOMENTS; operation <= SBN_OP_SUMS; operation++)
        for (int delay = 0; delay < COUNT_OF(delays); delay++)
            for (int width = 0; width < COUNT_OF(widths); width++)
                measure(operation, widths[width], delays[delay]);
    imitated_ranks_leave(&all);
}

bool bench_last_post(void)
{
    struct test_daemon daemon;
    daemon_set_up(&daemon);
    daemon.prepare = leave_the_first_core;
    daemon_launch(&daemon);
    bool succeeded = true;
    for (int size = 2; size <= MOST_IMITATED && succeeded; size *= 4) {
        struct job *job = job_create(size, NULL);
        for (int rank = 0; rank < size; rank++)
            job->sockets[rank] = daemon.socket;
        job_start_unjoined(job, 0, post_for_all);
        succeeded = job_finish(job);
    }
    return daemon_tear_down(&daemon) && succeeded;
}
