/* The NCCL transport's logic, on the simulator and its stand-in for NCCL. */
#include "proto/cuda_driver.h"
#include "tests/support/cluster.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <dlfcn.h>
#include <errno.h>
#include <seccomp.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum milestone { READY, RELEASED };

static char search_path[512];

static void use_nccl(int node, const char *variable, const char *another)
{
    if (!has_landlock())
        SKIP("this kernel has no Landlock");
    if (nodes[node].daemon.pid)
        node_stop(node, SIGTERM);
    node_configure(node, TEXT("10.77.0.%d", node + 1), cluster_key_file(), "transport = nccl");
    nodes[node].environment[0] = search_path;
    nodes[node].environment[1] = variable;
    nodes[node].environment[2] = another;
    node_start(node);
}

static uint32_t run_workload(const char *placement, uint32_t delay_seed)
{
    struct workload workload = {40, delay_seed};
    struct job *job = cluster_job(0, placement, &workload);
    job_start(job, workload_run);
    return workload_finish(job);
}

static void nccl_gives_the_same_bits_as_ucx(void **state)
{
    START_CLUSTER(7);
    uint32_t two = run_workload("010", 0), seven = run_workload("654321003", 0);
    for (int node = 0; node < 7; node++)
        use_nccl(node, NULL, NULL);
    assert_int_equal(run_workload("010", 1), two);
    assert_int_equal(run_workload("654321003", 2), seven);
    assert_contains(node_log(6), "the simulator has a stream");
    assert_null(strstr(node_log(0), "warning"));
}

static void an_asynchronous_error_costs_a_new_generation_and_no_bit(void **state)
{
    START_CLUSTER(3);
    uint32_t undisturbed = run_workload("012", 0);
    for (int node = 0; node < 3; node++)
        use_nccl(node, node == 1 ? "NCCL_SIM=fails-once" : NULL, "NCCL_SIM_AT=21");
    assert_int_equal(run_workload("012", 0), undisturbed);
    assert_contains(node_log(1), "goes on from exchange 21, in generation 2");
}

static void meet_endless_errors(struct rank *self)
{
    EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_NETWORK, "10 times in a row",
                 "NCCL cannot gather: a remote error: the stand-in's own words");
}

static void errors_without_end_fail_the_group(void **state)
{
    BEGIN_CLUSTER(2, "");
    for (int node = 0; node < 2; node++)
        use_nccl(node, "NCCL_SIM=gathers-fail", NULL);
    assert_true(run_cluster_job(0, "01", meet_endless_errors, NULL));
}

static void disagree_in_width(struct rank *self)
{
    static double values[3000];
    syncbn_sums sums = {.channels = self->rank ? 3000 : 5, .sum = values};
    EXPECT_ERROR(syncbn_sum(self->group, "bn", &sums, &(syncbn_totals){.sum = values}),
                 SYNCBN_ERR_MISMATCH, "(5 channels", "(3000 channels");
}

static void ranks_that_differ_in_width_still_gather_alike(void **state)
{
    BEGIN_CLUSTER(2, "");
    for (int node = 0; node < 2; node++)
        use_nccl(node, NULL, NULL);
    assert_true(run_cluster_job(0, "01", disagree_in_width, NULL));
}

static void lose_rank_one(struct rank *self)
{
    if (self->rank == 1)
        pause();
    EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_PEER, RANK_ON(self->job, 1, 1));
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
}

static void a_gather_that_cannot_end_or_be_aborted_does_not_outlive_its_group(void **state)
{
    BEGIN_CLUSTER(2, "");
    for (int node = 0; node < 2; node++)
        use_nccl(node, NULL, NULL);
    struct job *job = cluster_job(0, "01", NULL);
    job_start(job, lose_rank_one);
    EVENTUALLY(json_at(node_group(0), "waiting/layer"));
    pid_t worker = node_worker(0);
    job_kill(job, 1);
    job_await(job, READY, 1);
    EVENTUALLY(!is_alive(worker));
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

static void join_on_the_second_gpu(struct rank *self)
{
    struct sbn_cuda_driver cuda;
    void *context;
    /* Node 1's first rank has none, and its second has that one. */
    if (self->rank == 1)
        setenv("CUDA_SIM", "no-gpu", 1);
    if (self->rank == 2)
        EXPECT(!sbn_cuda_driver_load(&cuda, &(struct sbn_error){0}) &&
               cuda.retain_context(&context, 1) == 0 && cuda.set_context(context) == 0);
    EXPECT_OK(rank_join(self));
    EXPECT_OK(simple_reduce(self->group, "bn"));
}

static void the_worker_takes_a_gpu_of_its_ranks_and_cannot_read_the_key(void **state)
{
    BEGIN_CLUSTER(2, "");
    const char *pry = TEXT("NCCL_SIM_PRY=%s", cluster_key_file());
    use_nccl(0, NULL, NULL);
    use_nccl(1, pry, NULL);
    struct job *job = cluster_job(0, "011", NULL);
    for (int rank = 0; rank < 3; rank++)
        job_start_unjoined(job, rank, join_on_the_second_gpu);
    assert_true(job_finish(job));
    assert_contains(node_log(0), "a stream on GPU 0");
    assert_contains(node_log(1), "a stream on GPU 1");
    assert_contains(node_log(1), "opens the file: Permission denied");
}

struct obstacle {
    const char *on_the_node, *in_the_rank;
    syncbn_status status;
    const char *reason;
};

static void fail_to_join(struct rank *self)
{
    const struct obstacle *obstacle = self->job->argument;
    if (obstacle->in_the_rank && self->rank == 1)
        putenv((char *)obstacle->in_the_rank);
    EXPECT_ERROR(rank_join(self), obstacle->status, "on node-1", obstacle->reason);
}

static void expect_no_join(const struct obstacle *obstacle)
{
    struct job *job = cluster_job(0, "01", obstacle);
    for (int rank = 0; rank < 2; rank++)
        job_start_unjoined(job, rank, fail_to_join);
    EXPECT(job_finish(job));
}

static void where_nccl_cannot_start_the_join_says_why(void **state)
{
    static const struct obstacle obstacles[] = {
        {NULL, "CUDA_SIM=no-gpu", SYNCBN_ERR_CUDA, "has one (rank 1: cannot start the CUDA"},
        {"CUDA_SIM=no-gpu", NULL, SYNCBN_ERR_CUDA, "no device in the simulator"},
        {"CUDA_SIM=other-gpus", NULL, SYNCBN_ERR_CUDA, "not among the 8 that the daemon can"},
        {"CUDA_SIM=exclusive", NULL, SYNCBN_ERR_CUDA, "would lock the trainer out"},
        {"CUDA_SIM=mps", NULL, SYNCBN_ERR_CUDA, "would be a client of MPS"},
        {"NCCL_SIM=init-fails", NULL, SYNCBN_ERR_NETWORK, "NCCL cannot connect: a system err"},
    };
    BEGIN_CLUSTER(2, "");
    use_nccl(0, NULL, NULL);
    for (int i = 0; i < COUNT_OF(obstacles); i++) {
        use_nccl(1, obstacles[i].on_the_node, NULL);
        expect_no_join(&obstacles[i]);
    }
    node_stop(1, SIGTERM);
    node_configure(1, "10.77.0.2", cluster_key_file(),
                   "transport = nccl\nnccl_library = /no/nccl.so");
    node_start(1);
    expect_no_join(&(struct obstacle){NULL, NULL, SYNCBN_ERR_CUDA, "cannot load /no/nccl.so"});
}

static void a_worker_stays_out_of_the_nodes_mps(void **state)
{
    BEGIN_CLUSTER(2, "");
    for (int node = 0; node < 2; node++)
        use_nccl(node, "CUDA_MPS_PIPE_DIRECTORY=/tmp/nvidia-mps", NULL);
    assert_int_equal(run_workload("01", 0), run_workload("01", 1));
}

static void files_that_variables_name_work_or_are_refused_by_name(void **state)
{
    BEGIN_CLUSTER(2, "");
    const char *key = cluster_key_file();
    write_file(TEXT("%s.xml", key), "<system/>", 0644);
    const char *variables[] = {TEXT("NCCL_TOPO_FILE=%s.xml", key),
                               TEXT("NCCL_DEBUG_FILE=%s.%%h.log", key),
                               TEXT("NCCL_TOPO_FILE=%s", key)};
    use_nccl(0, variables[0], variables[1]);
    use_nccl(1, variables[2], "NCCL_DEBUG_FILE=/no/folder/log");
    run_workload("01", 0);
    assert_string_equal(RUN("cat", TEXT("%s.node-0.log", key))->output, "<system/>");
    assert_null(strstr(node_log(0), "warning"));
    EXPECT_TEXT(node_log(1), "NCCL_TOPO_FILE names", "cannot read: it is the cluster key",
                "NCCL_DEBUG_FILE names /no/folder/log, which the worker cannot write: No such");
}

static void a_sandbox_that_logs_or_is_off_denies_nothing(void **state)
{
    static const char *const modes[] = {"SYNCBN_WORKER_SANDBOX=on", "SYNCBN_WORKER_SANDBOX=log",
                                        "SYNCBN_WORKER_SANDBOX=off"};
    BEGIN_CLUSTER(3, "");
    for (int node = 0; node < 3; node++)
        use_nccl(node, modes[node], "NCCL_SIM_PRY=../etc/passwd");
    run_workload("012", 0);
    for (int node = 0; node < 3; node++) {
        assert_contains(node_log(node), node ? "file: it can" : "file: Permission denied");
        assert_int_equal(!strstr(node_log(node), "workers run unconfined"), node == 0);
        assert_int_equal(!strstr(node_log(node), "would deny reading /etc/passwd"), node != 1);
    }
}

/* For this thread and all that it starts, so this test comes last. */
static void take_landlock_away(void)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    EXPECT(seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(landlock_create_ruleset), 0) ==
               0 &&
           seccomp_load(filter) == 0);
    seccomp_release(filter);
}

static void without_landlock_nccl_is_refused_and_ucx_works(void **state)
{
    START_CLUSTER(2);
    uint32_t with_landlock = run_workload("01", 0);
    for (int node = 0; node < 2; node++)
        use_nccl(node, NULL, NULL);
    take_landlock_away();
    node_stop(1, SIGTERM);
    node_start(1);
    expect_no_join(&(struct obstacle){NULL, NULL, SYNCBN_ERR_SYSTEM, "no Landlock"});
    for (int node = 0; node < 2; node++) {
        node_stop(node, SIGTERM);
        node_configure(node, TEXT("10.77.0.%d", node + 1), cluster_key_file(), "");
        node_start(node);
    }
    assert_int_equal(run_workload("01", 0), with_landlock);
}

int main(void)
{
    /* Ranks then find it by its soname. */
    EXPECT(dlopen(built("tests/sim/libcuda.so.1"), RTLD_NOW));
    format_text(search_path, sizeof search_path, "LD_LIBRARY_PATH=%s", built("tests/sim"));
    cluster_prepare(7);
    const struct CMUnitTest tests[] = {
        CLUSTER_TEST(nccl_gives_the_same_bits_as_ucx),
        CLUSTER_TEST(an_asynchronous_error_costs_a_new_generation_and_no_bit),
        CLUSTER_TEST(errors_without_end_fail_the_group),
        CLUSTER_TEST(ranks_that_differ_in_width_still_gather_alike),
        CLUSTER_TEST(a_gather_that_cannot_end_or_be_aborted_does_not_outlive_its_group),
        CLUSTER_TEST(the_worker_takes_a_gpu_of_its_ranks_and_cannot_read_the_key),
        CLUSTER_TEST(where_nccl_cannot_start_the_join_says_why),
        CLUSTER_TEST(a_worker_stays_out_of_the_nodes_mps),
        CLUSTER_TEST(files_that_variables_name_work_or_are_refused_by_name),
        CLUSTER_TEST(a_sandbox_that_logs_or_is_off_denies_nothing),
        CLUSTER_TEST(without_landlock_nccl_is_refused_and_ucx_works),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
