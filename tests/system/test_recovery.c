/* On one node, the loss of a worker or of the daemon is a pause. */
#include "client/group.h"
#include "proto/util/atomic.h"
#include "tests/support/daemon.h"
#include "tests/support/process.h"
#include "tests/support/raw_client.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

enum milestone { READY, RELEASED, DONE };

static pid_t running_worker(void)
{
    json_t *group;
    EVENTUALLY(strcmp(json_text(group = daemon_group(), "state"), "running") == 0);
    return (pid_t)json_number(group, "worker_pid");
}

/* At each fault, rank 0 is asleep in an exchange, and rank 1 comes afterwards. */
static void meet_faults(struct rank *self)
{
    uint32_t hash = 0;
    for (int step = 0; step < *(const int *)self->job->argument; step++) {
        if (self->rank == 1)
            job_await(self->job, RELEASED, step + 1);
        hash = workload_step(self->group, step, hash);
    }
    self->job->numbers[self->rank] = hash;
}

static void await_step(int step)
{
    EVENTUALLY(strcmp(json_text(daemon_group(), "waiting/layer"), TEXT("layer%d", step)) == 0);
}

static uint32_t run_through(void (*fault)(int step), int steps)
{
    struct job *job = job_create(2, &steps);
    job_start(job, meet_faults);
    for (int step = 0; step < steps; step++) {
        if (fault) {
            await_step(step);
            fault(step);
        }
        job_reach(job, RELEASED);
    }
    uint32_t hash = workload_finish(job);
    EVENTUALLY(!daemon_group());
    return hash;
}

static void lose_a_process(int step)
{
    pid_t worker = running_worker();
    if (step < 2) {
        EXPECT(kill(worker, step ? SIGSTOP : SIGKILL) == 0);
    } else {
        if (step == 4)
            freeze(worker);
        daemon_stop(step == 2 ? SIGTERM : SIGKILL);
        daemon_restart();
    }
    EVENTUALLY(!is_alive(worker));
}

static void killing_or_stopping_a_worker_or_the_daemon_changes_no_bit(void **state)
{
    assert_int_equal(run_through(NULL, 5), run_through(lose_a_process, 5));
    EXPECT_TEXT(daemon_log(), "was killed by signal 9", "was stopped",
                "from exchange 5, in generation 6");
}

static void *hide_the_sleep(void *argument)
{
    struct rank *self = argument;
    EVENTUALLY(sbn_load_seq_cst(&self->group->segment->rank.sleeps));
    sbn_store_seq_cst(&self->group->segment->rank.sleeps, 0);
    job_reach(self->job, RELEASED);
    return NULL;
}

/* As when the worker is stopped between the two. No rank then waits, so it is not replaced. */
JOB_TEST(a_rank_finds_a_reply_for_which_it_was_not_woken, 2)
{
    pthread_t thread;
    if (self->rank == 0)
        EXPECT(pthread_create(&thread, NULL, hide_the_sleep, self) == 0);
    else
        job_await(self->job, RELEASED, 1);
    EXPECT_OK(simple_reduce(self->group, "bn"));
    job_reach(self->job, DONE);
    job_await(self->job, DONE, 2);
    EXPECT(self->rank != 0 || pthread_join(thread, NULL) == 0);
}

/* Under a debugger it does not count as stopped, so only its silence shows. */
static void wedge_the_worker(int step)
{
    pid_t worker = running_worker();
    EXPECT(ptrace(PTRACE_ATTACH, worker, 0, 0) == 0);
    for (int status = 0; !WIFSIGNALED(status);)
        EXPECT(waitpid(worker, &status, 0) == worker);
}

static void a_wedged_worker_is_replaced(void **state)
{
    if (geteuid() != 0)
        SKIP("it needs root");
    run_through(wedge_the_worker, 1);
    assert_contains(daemon_log(), "stopped answering");
}

static void lose_to_crashes(struct rank *self)
{
    if (self->rank == 1)
        job_await(self->job, DONE, 1);
    EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_DAEMON, "killed by signal 9",
                 "10 in a row");
    job_reach(self->job, DONE);
}

static void a_worker_that_keeps_crashing_fails_its_group_alone(void **state)
{
    struct job *job = job_create(2, NULL);
    job_start(job, lose_to_crashes);
    EVENTUALLY(json_at(daemon_group(), "waiting/layer"));
    pid_t last = 0, worker;
    for (int crash = 0; crash < 10; crash++, last = worker) {
        EVENTUALLY((worker = running_worker()) != last);
        assert_int_equal(kill(worker, SIGKILL), 0);
    }
    assert_true(job_finish(job));
    assert_contains(SYNCBNCTL("health")->output, "degraded: 3 workers have died");
}

static void only_exchange(struct rank *self)
{
    EXPECT_OK(simple_reduce(self->group, "bn"));
}

static void a_join_outlasts_the_daemon_and_may_begin_without_it(void **state)
{
    for (int signal = SIGKILL; signal <= SIGTERM; signal += SIGTERM - SIGKILL) {
        struct job *job = job_create(2, NULL);
        job_start_rank(job, 0, only_exchange);
        EVENTUALLY(daemon_group());
        daemon_stop(signal);
        job_start_rank(job, 1, only_exchange);
        EVENTUALLY(is_asleep(job->pids[1]));
        daemon_restart();
        assert_true(job_finish(job));
        EVENTUALLY(!daemon_group());
    }
}

/* Rank 1 dies while there is no daemon. Rank 0 needs a reply, and rank 2 has its last. */
static void outlive_rank_one(struct rank *self)
{
    only_exchange(self);
    job_reach(self->job, READY);
    job_await(self->job, self->rank == 0 ? RELEASED : DONE, 1);
    EXPECT_OK(syncbn_check(self->group));
    if (self->rank == 0)
        EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_PEER,
                     TEXT("rank 1 (on %s) has gone", host_name()));
    job_reach(self->job, DONE);
}

static void a_rank_that_does_not_come_back_fails_only_those_that_need_it(void **state)
{
    struct job *job = job_create(3, NULL), *anew = job_create(3, NULL);
    job_start(job, outlive_rank_one);
    job_await(job, READY, 3);
    daemon_stop(SIGKILL);
    job_kill(job, 1);
    daemon_restart();
    job_reach(job, RELEASED);
    EVENTUALLY(strstr(json_text(daemon_group(), "notice"), "(rank 1)"));

    /* A rank of the job's next start must not fill the gap. */
    memcpy(anew->id, job->id, sizeof job->id);
    job_start_rank(anew, 1, only_exchange);
    assert_true(job_finish(job));
    job_start_rank(anew, 0, only_exchange);
    job_start_rank(anew, 2, only_exchange);
    assert_true(job_finish(anew));
}

static void wait_in_vain(struct rank *self)
{
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
    EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_TIMEOUT, "after 1 s",
                 test_daemon.socket, "has gone; start syncbnd");
}

static void a_daemon_that_never_comes_back_is_named_at_the_timeout(void **state)
{
    struct job *job = job_create(2, NULL);
    job->timeout = 1;
    job_start(job, wait_in_vain);
    job_await(job, READY, 2);
    daemon_stop(SIGKILL);
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

static void leave_unheard(struct rank *self)
{
    only_exchange(self);
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
    EXPECT_OK(syncbn_check(self->group));
}

static void leaving_without_a_daemon_is_no_error(void **state)
{
    struct job *job = job_create(2, NULL);
    job_start(job, leave_unheard);
    job_await(job, READY, 2);
    daemon_stop(SIGKILL);
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

static void count_from_high_up(struct rank *self)
{
    const struct sbn_header sums = {.operation = SBN_OP_SUMS, .channels = 1, .arrays = 1};
    uint64_t start = *(const uint64_t *)self->job->argument;
    struct raw_client client;
    raw_connect(&client);
    client.segment->rank.posted = client.segment->worker.replied = start;
    EXPECT(!raw_join(&client, self->job->id, self->rank, 2));
    for (int step = 1; step <= 6; step++) {
        if (self->rank == 0 && step % 2)
            kill_and_await(running_worker());
        sbn_request_slot(client.segment, start + step)->payload[0] = step;
        EXPECT(raw_exchange(&client, &sums) && client.segment->reply.payload[0] == 2 * step);
    }
    job_reach(self->job, DONE);
    job_await(self->job, DONE, 2);
    raw_close(&client);
}

static void no_narrower_counter_wraps_the_sequence_around(void **state)
{
    static const int widths[] = {16, 31, 32, 53, 63};
    for (int i = 0; i < COUNT_OF(widths); i++) {
        uint64_t start = (UINT64_C(1) << widths[i]) - 3;
        struct job *job = job_create(2, &start);
        for (int rank = 0; rank < 2; rank++)
            job_start_unjoined(job, rank, count_from_high_up);
        assert_true(job_finish(job));
        EVENTUALLY(!daemon_group());
    }
}

static void start_the_copy(const struct test_daemon *daemon)
{
    become_program(daemon->log, (const char *[]){TEXT("%s/bin/syncbnd", daemon->directory), NULL});
}

static void upgrade_on_disk(int step)
{
    const char *worker = TEXT("%s/libexec/syncbn/syncbnd-worker", test_daemon.directory);
    EXPECT(unlink(worker) == 0);
    write_file(worker, "another release", 0755);
    lose_a_process(0);
}

static void a_daemon_keeps_its_own_worker_through_an_upgrade(void **state)
{
    daemon_stop(SIGTERM);
    assert_int_equal(RUN("cp", "-r", built("bin"), built("libexec"), test_daemon.directory)->status,
                     0);
    test_daemon.prepare = start_the_copy;
    daemon_restart();
    run_through(upgrade_on_disk, 1);
    RUN("rm", "-r", TEXT("%s/bin", test_daemon.directory),
        TEXT("%s/libexec", test_daemon.directory));
}

static int be_a_rank_that_kills_its_daemon(void)
{
    syncbn_group *group;
    EXPECT_OK(syncbn_join_env(&group));
    format_text(test_daemon.socket, sizeof test_daemon.socket, "%s", getenv("SYNCBN_SOCKET"));
    for (int step = 0; step < 4; step++) {
        workload_step(group, step, 0);
        if (syncbn_rank(group) == 0)
            kill_and_await((pid_t)json_number(daemon_status(), "pid"));
    }
    syncbn_leave(group);
    return EXIT_SUCCESS;
}

static void a_private_daemon_is_started_again_by_its_job(void **state)
{
    daemon_stop(SIGTERM);
    const struct outcome *outcome =
        SYNCBNCTL("run", "-n", "2", built("tests/system-recovery"), "rank");
    assert_contains(outcome->output, "has died; starting another");
    assert_int_equal(outcome->status, 0);
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "rank") == 0)
        return be_a_rank_that_kills_its_daemon();
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(killing_or_stopping_a_worker_or_the_daemon_changes_no_bit),
        DAEMON_TEST(a_rank_finds_a_reply_for_which_it_was_not_woken),
        DAEMON_TEST(a_wedged_worker_is_replaced),
        DAEMON_TEST(a_worker_that_keeps_crashing_fails_its_group_alone),
        DAEMON_TEST(a_join_outlasts_the_daemon_and_may_begin_without_it),
        DAEMON_TEST(a_rank_that_does_not_come_back_fails_only_those_that_need_it),
        DAEMON_TEST(a_daemon_that_never_comes_back_is_named_at_the_timeout),
        DAEMON_TEST(leaving_without_a_daemon_is_no_error),
        DAEMON_TEST(no_narrower_counter_wraps_the_sequence_around),
        DAEMON_TEST(a_daemon_keeps_its_own_worker_through_an_upgrade),
        DAEMON_TEST(a_private_daemon_is_started_again_by_its_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
