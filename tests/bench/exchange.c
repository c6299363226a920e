/* syncbn_reduce beside a bare hub process that adds the ranks' sums and squares in shared memory,
 * with everyone yielding. The same rank processes use the two in turn. */
#include "proto/atomic.h"
#include "tests/bench/bench.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/process.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CHANNELS = 256, MOST_RANKS = 8, ROUNDS = 31, WARM_UP = 500, TIMED = 2000 };

struct mailbox {
    alignas(128) uint64_t sequence;
    alignas(128) double values[2 * CHANNELS];
};

struct bare_hub {
    pthread_barrier_t round; /* the hub sleeps here while the daemon is measured */
    struct mailbox requests[MOST_RANKS], reply;
    struct comparison comparison;
};

static void await_number(const struct mailbox *mailbox, uint64_t sequence)
{
    while (sbn_load(&mailbox->sequence) != sequence)
        sched_yield();
}

static void add_into(double *restrict total, const double *restrict part)
{
    for (int i = 0; i < 2 * CHANNELS; i++)
        total[i] += part[i];
}

static void serve(struct bare_hub *hub, int size)
{
    uint64_t sequence = 0;
    for (int round = 0; round < ROUNDS; round++) {
        pthread_barrier_wait(&hub->round);
        for (int step = 0; step < WARM_UP + TIMED; step++) {
            double total[2 * CHANNELS] = {0};
            sequence++;
            for (int rank = 0; rank < size; rank++) {
                await_number(&hub->requests[rank], sequence);
                add_into(total, hub->requests[rank].values);
            }
            memcpy(hub->reply.values, total, sizeof total);
            sbn_store(&hub->reply.sequence, sequence);
        }
    }
}

struct buffers {
    double local[2 * CHANNELS], global[2 * CHANNELS];
};

static void through_the_bare_hub(const struct rank *self, struct buffers *buffers)
{
    struct bare_hub *hub = (struct bare_hub *)self->job->argument;
    struct mailbox *mine = &hub->requests[self->rank];
    memcpy(mine->values, buffers->local, sizeof buffers->local);
    sbn_store(&mine->sequence, mine->sequence + 1);
    await_number(&hub->reply, mine->sequence);
    memcpy(buffers->global, hub->reply.values, sizeof buffers->global);
    EXPECT(buffers->global[0] == 4 * self->job->size);
}

static void through_the_daemon(const struct rank *self, struct buffers *buffers)
{
    syncbn_moments local = {CHANNELS, 2, buffers->local, buffers->local + CHANNELS, NULL};
    syncbn_stats global = {0, buffers->global, buffers->global + CHANNELS, NULL};
    EXPECT(syncbn_reduce(self->group, "layer1.0.bn1", &local, 0, &global) == SYNCBN_OK);
    EXPECT(global.mean[0] == 2 && global.invstd[CHANNELS - 1] == 1);
}

static double microseconds_each(const struct rank *self,
                                void (*exchange)(const struct rank *, struct buffers *))
{
    struct buffers buffers;
    for (int c = 0; c < CHANNELS; c++) {
        buffers.local[c] = 4;
        buffers.local[CHANNELS + c] = 10;
    }
    for (int step = 0; step < WARM_UP; step++)
        exchange(self, &buffers);
    double started = now_seconds();
    for (int step = 0; step < TIMED; step++)
        exchange(self, &buffers);
    return (now_seconds() - started) * 1e6 / TIMED;
}

static void take_turns(struct rank *self)
{
    struct bare_hub *hub = (struct bare_hub *)self->job->argument;
    for (int round = 0; round < ROUNDS; round++) {
        double ours = microseconds_each(self, through_the_daemon);
        /* Until the worker sleeps, it would compete with the floor. */
        sleep_seconds(0.005);
        pthread_barrier_wait(&hub->round);
        double floor = microseconds_each(self, through_the_bare_hub);
        if (self->rank == 0)
            comparison_add(&hub->comparison, ours, floor);
    }
}

static bool measure(int size)
{
    struct bare_hub *hub =
        mmap(NULL, sizeof *hub, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(hub != MAP_FAILED);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&hub->round, &shared, size + 1);
    pid_t server = fork_child();
    if (server == 0) {
        serve(hub, size);
        _exit(0);
    }
    if (!run_job(size, take_turns, hub) || wait_for_child(server) != 0)
        return false;
    const struct comparison *result = &hub->comparison;
    double ratio = comparison_ratio(result);
    printf("%5d  %9.2f  %11.2f  %5.2f  %s\n", size, median(result->subject, ROUNDS),
           median(result->floor, ROUNDS), ratio, verdict(ratio, 2));
    munmap(hub, sizeof *hub);
    return true;
}

static struct test_daemon bare_daemon;

/* Where processes land on the cores matters more than the figures, so each round has new workers.
 */
static void alternate_daemons(struct rank *self)
{
    struct comparison *comparison = (struct comparison *)self->job->argument;
    for (int round = 0; round < MOST_ROUNDS; round++) {
        double times[2];
        for (int turn = 0; turn < 2; turn++) {
            bool bare = (round + turn) % 2;
            syncbn_options options = {.socket = bare ? bare_daemon.socket : NULL};
            EXPECT_OK(
                syncbn_join(&self->group, self->job->id, self->rank, self->job->size, &options));
            times[bare] = microseconds_each(self, through_the_daemon);
            syncbn_leave(self->group);
            self->group = NULL;
        }
        if (self->rank == 0)
            comparison_add(comparison, times[0], times[1]);
    }
}

bool bench_figures(void)
{
    printf("\nThe same, beside a worker that keeps no figures (target: at most 1.03)\n");
    printf("ranks  with us  without us  ratio\n");
    daemon_set_up(&bare_daemon);
    bare_daemon.program = "tests/bare/bin/syncbnd";
    daemon_launch(&bare_daemon);
    struct comparison *result =
        mmap(NULL, sizeof *result, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int size = 2; size <= MOST_RANKS; size *= 2) {
        result->rounds = 0;
        struct job *job = job_create(size, result);
        for (int rank = 0; rank < size; rank++)
            job_start_unjoined(job, rank, alternate_daemons);
        EXPECT(job_finish(job));
        printf("%5d  %7.2f  %10.2f  %5.3f  %s\n", size, median(result->subject, MOST_ROUNDS),
               median(result->floor, MOST_ROUNDS), comparison_ratio(result),
               verdict(comparison_ratio(result), 1.03));
    }
    munmap(result, sizeof *result);
    return daemon_tear_down(&bare_daemon);
}

bool bench_exchange(void)
{
    printf("\nAn exchange of %d channels (target: a ratio of at most 2)\n", CHANNELS);
    printf("ranks  syncbn us  bare hub us  ratio\n");
    return measure(2) && measure(4) && measure(MOST_RANKS);
}
