/* A job of real processes, one for each rank. */
#pragma once

#include "tests/support/expect.h"

#include <sys/types.h>

enum { JOB_MAX_RANKS = 256 };

/* In memory that the test and its ranks share. */
struct job {
    char id[SYNCBN_ID_MAX];
    int size;
    double timeout;
    const void *argument;
    const char *sockets[JOB_MAX_RANKS]; /* where a rank's is NULL, it has the test's */
    pid_t pids[JOB_MAX_RANKS];
    bool killed[JOB_MAX_RANKS];
    int milestones[8];
    double numbers[JOB_MAX_RANKS];
};

struct rank {
    struct job *job;
    int rank;
    syncbn_group *group; /* left at the end, unless it is NULL by then */
};

typedef void rank_main(struct rank *self);

/* Its timeout is far longer than any test, so one that passes has not waited for it. */
struct job *job_create(int size, const void *argument);

/* The rank joins, and then runs `main`. */
void job_start_rank(struct job *job, int rank, rank_main *main);
void job_start(struct job *job, rank_main *main);

/* The rank only runs `main`, which may join. */
void job_start_unjoined(struct job *job, int rank, rank_main *main);
syncbn_status rank_join(struct rank *self);

void job_kill(struct job *job, int rank);

/* Waits for the ranks and frees the job. Returns whether all that were not killed succeeded. */
bool job_finish(struct job *job);

bool run_job(int size, rank_main *main, const void *argument);

/* Counters by which ranks and the test wait for each other, outside the product. */
void job_reach(struct job *job, int milestone);
void job_await(struct job *job, int milestone, int count);

/* One exchange of one channel, in which every rank has the values 1 and 3. Checks the result. */
syncbn_status simple_reduce(syncbn_group *group, const char *layer);

/* Defines a cmocka test in which `size` ranks run the function body that follows, with `self`. */
#define JOB_TEST(name, size)                                                                       \
    static void name##_rank(struct rank *self);                                                    \
    static void name(void **state)                                                                 \
    {                                                                                              \
        assert_true(run_job(size, name##_rank, NULL));                                             \
    }                                                                                              \
    static void name##_rank(struct rank *self)

/* "rank 1 (pid 4711 on node-a)", as failures name it. */
#define PROCESS_NAME(job, rank) TEXT("rank %d (pid %d on %s)", rank, (job)->pids[rank], host_name())
