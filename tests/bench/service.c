/* What an idle daemon costs, and how soon a death is noticed. */
#include "tests/bench/bench.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/process.h"

#include <time.h>
#include <unistd.h>

enum { IDLE_SECONDS = 5, KILLS = 21 };
enum milestone { READY, RELEASED };

static double cpu_seconds(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    EXPECT(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &used) == 0);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static void idle(struct rank *self)
{
    EXPECT_OK(simple_reduce(self->group, "bn"));
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
}

static bool measure_idling(void)
{
    struct job *job = job_create(4, NULL);
    job_start(job, idle);
    job_await(job, READY, 4);
    pid_t daemon = test_daemon.pid, worker = (pid_t)json_number(daemon_group(), "worker_pid");
    double before = cpu_seconds(daemon) + cpu_seconds(worker);
    sleep_seconds(IDLE_SECONDS);
    double percent = (cpu_seconds(daemon) + cpu_seconds(worker) - before) * 100 / IDLE_SECONDS;
    double megabytes = (double)(proc_number(daemon, "status", "VmRSS:") + proc_number(worker, "status", "VmRSS:")) * 1024e-6;
    printf("\nThe daemon and the worker of an idle group of 4, over %d s\n", IDLE_SECONDS);
    printf("share of a core  %7.3f %%   (target: under 0.5)  %s\n", percent, verdict(percent, 0.5));
    printf("resident memory  %7.1f MB  (target: under 20)   %s\n", megabytes, verdict(megabytes, 20));
    job_reach(job, RELEASED);
    return job_finish(job);
}

static void wait_in_vain(struct rank *self)
{
    if (self->rank == 1) {
        /* A child that lives on, as a data loader does. */
        if (fork() == 0) {
            job_await(self->job, READY, 1);
            _exit(0);
        }
        pause();
    }
    EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_PEER, "was killed");
    self->job->numbers[0] = now_seconds();
    job_reach(self->job, READY);
}

static bool measure_noticing(void)
{
    double milliseconds[KILLS], worst = 0;
    for (int round = 0; round < KILLS; round++) {
        struct job *job = job_create(2, NULL);
        job_start(job, wait_in_vain);
        EVENTUALLY(json_at(daemon_group(), "waiting/layer"));
        double killed_at = now_seconds();
        job_kill(job, 1);
        job_await(job, READY, 1);
        milliseconds[round] = (job->numbers[0] - killed_at) * 1e3;
        worst = milliseconds[round] > worst ? milliseconds[round] : worst;
        if (!job_finish(job))
            return false;
    }
    printf("\nFrom a rank's SIGKILL to its peer's error, over %d kills\n", KILLS);
    printf("median %.2f ms, worst %.2f ms (target: under 100)  %s\n", median(milliseconds, KILLS), worst, verdict(worst, 100));
    return true;
}

bool bench_service(void)
{
    return measure_idling() && measure_noticing();
}
