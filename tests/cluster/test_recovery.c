/* Across nodes, losses are pauses. An argument gives the number of faults in the chaos test, and a
 * second its seed. */
#include "proto/util/atomic.h"
#include "tests/support/cluster.h"
#include "tests/support/footprint.h"
#include "tests/support/process.h"
#include "tests/support/random.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum milestone { READY, RELEASED, PROGRESS, ROUNDS };
enum { NODES = 3, STEPS_A_ROUND = 40 };
#define PLACEMENT "01212"

static int faults = 60;
static uint32_t seed = 1;

/* Each round forms a group, works, and leaves. The parent lasts, and rank 0 says in it when to
 * stop. */
static void work_in_rounds(struct rank *self)
{
    alarm(0);
    for (double stop = 0; stop == 0;) {
        syncbn_group *group;
        uint32_t hash = 0;
        EXPECT_OK(syncbn_split_consecutive(self->group, 0, &group));
        for (int step = 0; step < STEPS_A_ROUND; step++) {
            hash = workload_step(group, step, hash);
            if (self->rank == 0)
                job_reach(self->job, PROGRESS);
        }
        syncbn_leave(group);
        EXPECT(hash == *(const uint32_t *)self->job->argument);
        if (self->rank == 0)
            job_reach(self->job, ROUNDS);
        stop = self->rank == 0 && sbn_load_seq_cst(&self->job->milestones[RELEASED]);
        EXPECT_OK(syncbn_sum(self->group, "stop", &(syncbn_sums){.channels = 1, .sum = &stop},
                             &(syncbn_totals){.sum = &stop}));
    }
}

static struct job *start_working(int coordinator)
{
    static const struct workload workload = {.steps = STEPS_A_ROUND};
    static uint32_t undisturbed;
    struct job *job = cluster_job(coordinator, PLACEMENT, &workload);
    job_start(job, workload_run);
    undisturbed = workload_finish(job);
    job = cluster_job(coordinator, PLACEMENT, &undisturbed);
    job_start(job, work_in_rounds);
    job_await(job, ROUNDS, 1);
    return job;
}

static void await_progress(struct job *job)
{
    int wanted = sbn_load_seq_cst(&job->milestones[PROGRESS]) + 2;
    for (double end = now_seconds() + 30; sbn_load_seq_cst(&job->milestones[PROGRESS]) < wanted;) {
        sleep_seconds(0.005);
        if (now_seconds() < end)
            continue;
        /* The timing differs in each run, so the seed alone would not explain it. */
        for (int node = 0; node < NODES; node++)
            fprintf(stderr, "# node %d:\n%s%s", node, daemon_log_of(&nodes[node].daemon),
                    SYNCBNCTL("status", "--socket", nodes[node].daemon.socket)->output);
        expect_failed(__FILE__, __LINE__, "the job has made no progress");
    }
}

static void finish_working(struct job *job)
{
    job_await(job, ROUNDS, sbn_load_seq_cst(&job->milestones[ROUNDS]) + 1);
    job_reach(job, RELEASED);
    EXPECT(job_finish(job));
}

static void signal_a_worker(int node, int number, struct random *random)
{
    pid_t workers[8];
    int count = find_children(nodes[node].daemon.pid, workers, COUNT_OF(workers));
    if (count == 0 || count > COUNT_OF(workers))
        return;
    /* Until it has taken its name, it is only a fork of the daemon. */
    pid_t worker = workers[random_below(random, count)];
    if (strstr(read_proc(worker, "comm"), "worker"))
        kill(worker, number);
}

/* Mostly short, and now and then long enough to be noticed. */
static void stay_away(struct random *random)
{
    bool is_long = random_below(random, 60) == 0;
    sleep_seconds(is_long ? 2.5 : 0.1 * random_uniform(random));
}

static void signal_ranks(const struct job *job, int number)
{
    for (int rank = 0; rank < job->size; rank++)
        kill(job->pids[rank], number);
}

/* A service may be restarted meanwhile. Daemons that are part of the job resume before it. */
static void suspend(const struct job *job, int node, struct random *random)
{
    bool has_daemons = random_below(random, 2);
    signal_ranks(job, SIGSTOP);
    for (int each = 0; each < NODES && has_daemons; each++) {
        freeze(nodes[each].daemon.pid);
        signal_a_worker(each, SIGSTOP, random);
    }
    if (!has_daemons) {
        node_stop(node, SIGKILL);
        node_start(node);
    }
    stay_away(random);
    for (int each = 0; each < NODES; each++) {
        pid_t workers[8];
        kill(nodes[each].daemon.pid, SIGCONT);
        int count = find_children(nodes[each].daemon.pid, workers, COUNT_OF(workers));
        for (int i = 0; i < count && i < COUNT_OF(workers); i++)
            kill(workers[i], SIGCONT);
    }
    signal_ranks(job, SIGCONT);
}

static void cause_a_fault(const struct job *job, struct random *random)
{
    int node = random_below(random, NODES), kind = random_below(random, 14);
    if (kind < 4) {
        signal_a_worker(node, kind == 0 ? SIGSTOP : SIGKILL, random);
    } else if (kind < 8) {
        /* One that is asked to stop before it has a rank takes its socket along. */
        if (kind == 4)
            EVENTUALLY(json_at(daemon_status_of(&nodes[node].daemon), "groups/0/worker_pid"));
        node_stop(node, kind == 4 ? SIGTERM : SIGKILL);
        sleep_seconds(0.1 * random_uniform(random));
        node_start(node);
    } else if (kind == 8) {
        for (int each = 0; each < NODES; each++)
            node_stop(each, SIGKILL);
        for (int each = 0; each < NODES; each++)
            node_start((node + each) % NODES);
    } else if (kind == 9) {
        freeze(nodes[node].daemon.pid);
        stay_away(random);
        kill(nodes[node].daemon.pid, SIGCONT);
    } else if (kind >= 12) {
        suspend(job, node, random);
    } else {
        switch_cut(node, true);
        stay_away(random);
        switch_cut(node, false);
    }
}

static void await_idleness(void)
{
    for (int node = 0; node < NODES; node++)
        EVENTUALLY(!node_group(node) && count_children(nodes[node].daemon.pid) == 0);
}

static void random_kills_suspensions_and_partitions_change_no_bit_and_leave_nothing(void **state)
{
    struct random random = random_from(seed);
    struct footprint fresh[NODES];
    START_CLUSTER(NODES);
    /* Orphans come to this process, where they can be counted. */
    assert_int_equal(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    for (int node = 0; node < NODES; node++) {
        fresh[node] = footprint_of(nodes[node].daemon.pid);
        /* libuv sets one aside at its first connection. */
        fresh[node].descriptors += fresh[node].descriptors >= 0;
    }
    struct job *job = start_working(0);
    for (int fault = 0, in_a_row = 0; fault < faults; fault++) {
        expect_context("fault %d of seed %u", fault, seed);
        sleep_seconds(0.03 * random_uniform(&random));
        cause_a_fault(job, &random);
        in_a_row = in_a_row < 2 && random_below(&random, 3) == 0 ? in_a_row + 1 : 0;
        if (in_a_row == 0)
            await_progress(job);
    }
    printf("# %d faults in %d rounds\n", faults, job->milestones[ROUNDS]);
    finish_working(job);
    await_idleness();
    while (waitpid(-1, NULL, WNOHANG) > 0)
        continue;
    assert_int_equal(count_children(getpid()), NODES);
    for (int node = 0; node < NODES; node++)
        expect_no_growth(nodes[node].daemon.pid, fresh[node]);
}

static void nodes_can_be_restarted_in_turn_and_so_can_a_coordinator_without_ranks(void **state)
{
    START_CLUSTER(NODES + 1);
    struct job *job = start_working(NODES);
    for (int node = 0; node <= NODES; node++) {
        node_stop(node, SIGTERM);
        node_start(node);
        job_await(job, ROUNDS, sbn_load_seq_cst(&job->milestones[ROUNDS]) + 2);
    }
    finish_working(job);
}

static void the_key_can_be_changed_under_a_running_job(void **state)
{
    START_CLUSTER(NODES);
    struct job *job = cluster_job(0, "012", &(struct workload){.steps = 3000});
    job_start(job, workload_run);
    EVENTUALLY(json_number(node_group(0), "exchanges") > 0);
    assert_true(unlink(cluster_key_file()) == 0 &&
                SYNCBNCTL("keygen", cluster_key_file())->status == 0);
    for (int node = 0; node < NODES; node++) {
        if (node > 0)
            EVENTUALLY(strstr(json_text(node_group(node), "notice"), "different cluster key"));
        node_stop(node, SIGTERM);
        node_start(node);
    }
    workload_finish(job);
}

static void a_partition_that_outlasts_the_connections_is_only_a_pause(void **state)
{
    START_CLUSTER(NODES);
    struct job *job = cluster_job(0, "012", &(struct workload){.steps = 3000});
    job_start(job, workload_run);
    EVENTUALLY(json_number(node_group(0), "exchanges") > 0);
    switch_cut(1, true);
    EVENTUALLY(strcmp(json_text(node_group(1), "ranks/0/state"), "unknown") == 0);
    switch_cut(1, false);
    EVENTUALLY(strstr(node_log(2), "in generation"));
    workload_finish(job);
    EXPECT_TEXT(node_log(2), "silent: node-1", "no longer held up");
}

static void exchange_twice(struct rank *self)
{
    EXPECT_OK(simple_reduce(self->group, "bn"));
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
    EXPECT_OK(simple_reduce(self->group, "bn"));
}

/* The other nodes may need it for a reply that this node's ranks already have. */
static void a_worker_that_is_stopped_in_its_start_is_replaced_though_no_rank_waits(void **state)
{
    START_CLUSTER(NODES);
    struct job *job = cluster_job(0, "012", NULL);
    job_start(job, exchange_twice);
    job_await(job, READY, 3);
    freeze(nodes[2].daemon.pid);
    EXPECT(kill(node_worker(0), SIGKILL) == 0);
    EVENTUALLY(strcmp(json_text(node_group(1), "state"), "starting") == 0);
    freeze(node_worker(1));
    kill(nodes[2].daemon.pid, SIGCONT);
    EVENTUALLY(strstr(node_log(1), "was stopped"));
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

static void outlive_node_two(struct rank *self)
{
    EXPECT_OK(simple_reduce(self->group, "bn"));
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
    EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_PEER, "rank 2 (on node-2) has gone");
}

/* Nobody is left who remembers the node, but for the segments. */
static void a_node_that_comes_back_without_its_ranks_is_named(void **state)
{
    START_CLUSTER(NODES);
    struct job *job = cluster_job(0, "012", NULL);
    job_start(job, outlive_node_two);
    job_await(job, READY, 3);
    for (int node = 0; node < NODES; node++)
        node_stop(node, SIGKILL);
    job_kill(job, 2);
    job_reach(job, RELEASED);
    node_start(1);
    node_start(0);
    EVENTUALLY(strstr(json_text(node_group(1), "notice"), "lost: node-2 (rank 2)"));
    node_start(2);
    assert_true(job_finish(job));
}

int main(int argc, char **argv)
{
    faults = argc > 1 ? (int)strtol(argv[1], NULL, 10) : faults;
    seed = argc > 2 ? (uint32_t)strtoul(argv[2], NULL, 10) : seed;
    cluster_prepare(NODES + 1);
    const struct CMUnitTest tests[] = {
        CLUSTER_TEST(random_kills_suspensions_and_partitions_change_no_bit_and_leave_nothing),
        CLUSTER_TEST(nodes_can_be_restarted_in_turn_and_so_can_a_coordinator_without_ranks),
        CLUSTER_TEST(the_key_can_be_changed_under_a_running_job),
        CLUSTER_TEST(a_partition_that_outlasts_the_connections_is_only_a_pause),
        CLUSTER_TEST(a_worker_that_is_stopped_in_its_start_is_replaced_though_no_rank_waits),
        CLUSTER_TEST(a_node_that_comes_back_without_its_ranks_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
