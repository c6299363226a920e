/* Groups across nodes: values, bits, placements, addresses and subgroups. */
#include "tests/support/cluster.h"
#include "tests/support/process.h"
#include "tests/support/trial.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <signal.h>
#include <stdlib.h>

enum milestone { READY, RELEASED };
enum { STEPS = 60 };

static uint32_t run_workload(int coordinator, const char *placement, uint32_t delay_seed)
{
    struct workload workload = {STEPS, delay_seed};
    struct job *job = cluster_job(coordinator, placement, &workload);
    job_start(job, workload_run);
    return workload_finish(job);
}

struct layout {
    int nodes;
    const char *placement;
};

static void results_are_right_and_the_same_bits_in_every_run(void **state)
{
    /* The workload's one widest exchange alone has this many bytes. */
    enum { WIDEST = 2 * SYNCBN_MAX_CHANNELS * sizeof(double) };
    const struct layout *layout = *state;
    START_CLUSTER(layout->nodes);
    uint64_t before[MOST_HOSTS] = {0}, most = 0;
    for (int node = 0; node < layout->nodes; node++)
        before[node] = switch_bytes_from(node);
    uint32_t undisturbed = run_workload(0, layout->placement, 0);
    for (int node = 0; node < layout->nodes; node++) {
        uint64_t sent = switch_bytes_from(node) - before[node];
        assert_true(sent > WIDEST / 4);
        most = sent > most ? sent : most;
    }
    assert_true(most > WIDEST);
    for (int run = 1; run <= 2; run++)
        assert_int_equal(run_workload(run % layout->nodes, layout->placement, run), undisturbed);
    for (int node = 0; node < layout->nodes; node++) {
        assert_null(strstr(node_log(node), "warning"));
        assert_null(strstr(node_log(node), "UCX"));
    }
}

static void the_bits_depend_on_the_placement_and_not_on_the_hosts(void **state)
{
    START_CLUSTER(4);
    uint32_t first = run_workload(0, "01201", 0);
    assert_int_equal(run_workload(1, "32032", 1), first);
    assert_int_not_equal(run_workload(0, "00112", 0), first);
}

static void run_layers(struct rank *self)
{
    for (uint32_t seed = 0; seed < 12; seed++) {
        struct trial trial = random_trial(seed, self->rank, self->job->size);
        trial_check(self->group, &host_device, &trial);
    }
}

static void whole_layers_equal_one_process(void **state)
{
    START_CLUSTER(3);
    assert_true(run_cluster_job(2, "01021", run_layers, NULL));
}

static void many_groups_run_at_once_over_different_nodes(void **state)
{
    static const char *const placements[] = {"01", "234", "43210", "11", "040", "3", "1223", "01"};
    static const struct workload workload = {STEPS, 5};
    struct job *jobs[COUNT_OF(placements)];
    START_CLUSTER(5);
    for (int i = 0; i < COUNT_OF(placements); i++) {
        jobs[i] = cluster_job(i % 5, placements[i], &workload);
        job_start(jobs[i], workload_run);
    }
    for (int i = 0; i < COUNT_OF(placements); i++)
        workload_finish(jobs[i]);
}

static void daemons_may_start_in_any_order(void **state)
{
    static const struct workload workload = {.steps = 5};
    BEGIN_CLUSTER(3, "");
    struct job *job = cluster_job(0, "210", &workload);
    for (int rank = 0; rank < 3; rank++) {
        node_start(2 - rank);
        job_start_rank(job, rank, workload_run);
        if (rank < 2)
            EVENTUALLY(strstr(json_text(node_group(2 - rank), "notice"), "coordinator is unreach"));
    }
    workload_finish(job);
}

/* With the id that node 1 hands out. */
static void expect_working_cluster(const char *address)
{
    static const struct workload workload = {.steps = 15};
    cluster_start();
    struct job *job = cluster_job(1, "012", &workload);
    setenv("SYNCBN_SOCKET", nodes[1].daemon.socket, 1);
    EXPECT_OK(syncbn_new_id(job->id));
    EXPECT(strcmp(strchr(job->id, '@') + 1, address) == 0);
    EXPECT_TEXT(SYNCBNCTL("new-id")->output, address);
    job_start(job, workload_run);
    workload_finish(job);
    for (int node = 0; node < 3; node++)
        node_stop(node, SIGTERM);
}

static void nodes_may_use_names_wildcards_and_ipv6(void **state)
{
    BEGIN_CLUSTER(3, "");
    for (int node = 0; node < 3; node++)
        node_configure(node, TEXT("node-%d", node), cluster_key_file(), "");
    expect_working_cluster("10.77.0.2:7461");
    for (int node = 0; node < 3; node++)
        node_configure(node, "0.0.0.0", cluster_key_file(), "");
    expect_working_cluster("node-1:7461");
    for (int node = 0; node < 3; node++)
        node_configure(node, TEXT("[fd77::%d]", node + 1), cluster_key_file(), "");
    expect_working_cluster("[fd77::2]:7461");
    for (int node = 0; node < 3; node++)
        node_configure(node, "[::]", cluster_key_file(),
                       TEXT("advertise = [fd77::%d]:7461", node + 1));
    expect_working_cluster("[fd77::2]:7461");
    for (int node = 0; node < 3; node++)
        node_configure(node, "[::]", cluster_key_file(), "");
    expect_working_cluster("node-1:7461");
}

static void a_coordinator_may_go_by_another_name_than_its_own(void **state)
{
    static const struct workload workload = {.steps = 5};
    START_CLUSTER(2);
    struct job *job = cluster_job(0, "01", &workload);
    const char *id = SYNCBNCTL("new-id", "--coordinator", "node-0:7461")->output;
    format_text(job->id, sizeof job->id, "%.*s", (int)strcspn(id, "\n"), id);
    assert_contains(job->id, "@node-0:7461");
    job_start(job, workload_run);
    workload_finish(job);
}

/* The only other fabric that a test can have. */
static void nothing_assumes_tcp(void **state)
{
    BEGIN_CLUSTER(3, "");
    cluster_start();
    uint32_t over_tcp = run_workload(0, "0121", 0);
    for (int node = 0; node < 3; node++) {
        node_stop(node, SIGTERM);
        nodes[node].environment[0] = "UCX_TLS=sysv";
        nodes[node].environment[1] = "UCX_SHM_DEVICES=all";
        nodes[node].environment[2] = "UCX_SYSV_ERROR_HANDLING=y";
        /* Its wake-ups do not cross network namespaces. */
        nodes[node].on_bridge = true;
        node_configure(node, TEXT("127.0.0.%d", node + 1), cluster_key_file(), "");
        node_start(node);
    }
    uint64_t before = proc_number(nodes[0].daemon.pid, "net/dev", "lo:");
    assert_int_equal(run_workload(0, "0121", 3), over_tcp);
    assert_true(proc_number(nodes[0].daemon.pid, "net/dev", "lo:") - before < 100000);
}

static void hold_until_released(struct rank *self)
{
    EXPECT_OK(simple_reduce(self->group, "bn"));
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
}

static void status_shows_who_is_where(void **state)
{
    START_CLUSTER(3);
    struct job *job = cluster_job(0, "212", NULL);
    job_start(job, hold_until_released);
    job_await(job, READY, 3);
    for (int node = 1; node <= 2; node++) {
        json_t *group = node_group(node);
        assert_string_equal(json_text(group, "coordinator"), "10.77.0.1:7461");
        assert_string_equal(json_text(group, "nodes/1/address"), "10.77.0.2:7461");
        for (int rank = 0; rank < 3; rank++) {
            json_t *entry = json_at(group, TEXT("ranks/%d", rank));
            assert_string_equal(json_text(entry, "host"), rank == 1 ? "node-1" : "node-2");
            assert_string_equal(json_text(entry, "state"), "present");
            assert_int_equal(json_number(entry, "node"), rank == 1);
        }
        assert_int_equal(json_number(group, TEXT("ranks/%d/pid", node)), job->pids[node]);
    }
    EXPECT_TEXT(SYNCBNCTL("status", "--socket", nodes[1].daemon.socket)->output, "node-2\n",
                "coordinator: 10.77.0.1:7461", "over ucx");
    EXPECT_TEXT(SYNCBNCTL("status", "--socket", nodes[0].daemon.socket)->output,
                "coordinates group", "3 of 3 ranks", "groups: 0");
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

/* `members` has a character for each rank of the parent: 1 for those in this rank's subgroup. */
static void expect_subgroup(const struct rank *self, syncbn_group *subgroup, const char *members)
{
    int size = 0, rank = 0;
    double expected = 0, own = 1 << self->rank, total = 0;
    for (int other = 0; members[other]; other++) {
        size += members[other] == '1';
        rank += members[other] == '1' && other < self->rank;
        expected += members[other] == '1' ? 1 << other : 0;
    }
    EXPECT(syncbn_size(subgroup) == size && syncbn_rank(subgroup) == rank);
    EXPECT_OK(syncbn_sum(subgroup, "bn", &(syncbn_sums){.channels = 1, .sum = &own},
                         &(syncbn_totals){.sum = &total}));
    EXPECT(total == expected);
}

/* The placement is 001212. */
static void split_in_every_way(struct rank *self)
{
    static const char *const pairs[] = {"110000", "001100", "000011"};
    static const char *const by_node[] = {"110000", "110000", "001010",
                                          "000101", "001010", "000101"};
    syncbn_group *sub, *again, *inner;
    EXPECT_OK(syncbn_split_consecutive(self->group, 2, &sub));
    EXPECT_OK(syncbn_split_consecutive(self->group, 2, &again));
    expect_subgroup(self, again, pairs[self->rank / 2]);
    expect_subgroup(self, sub, pairs[self->rank / 2]);
    syncbn_leave(again);
    syncbn_leave(sub);

    EXPECT_OK(syncbn_split_consecutive(self->group, 0, &sub));
    expect_subgroup(self, sub, "111111");
    EXPECT_OK(syncbn_split_by_node(sub, &inner));
    syncbn_leave(sub);
    expect_subgroup(self, inner, by_node[self->rank]);
    syncbn_leave(inner);

    EXPECT_OK(syncbn_split(self->group, self->rank == 2 ? -1 : self->rank % 2 * INT32_MAX, &sub));
    if (self->rank == 2)
        EXPECT(!sub);
    else
        expect_subgroup(self, sub, self->rank % 2 ? "010101" : "100010");
    syncbn_leave(sub);

    EXPECT_ERROR(syncbn_split_consecutive(self->group, 4, &sub), SYNCBN_ERR_ARGUMENT, "size is 4",
                 "divide the group's 6 ranks");
    EXPECT_ERROR(syncbn_split_consecutive(self->group, -2, &sub), SYNCBN_ERR_ARGUMENT,
                 "size is -2");
    EXPECT_ERROR(syncbn_split(self->group, 0, NULL), SYNCBN_ERR_ARGUMENT, "NULL");
    EXPECT_OK(simple_reduce(self->group, "still whole"));
    EXPECT_ERROR(syncbn_split_consecutive(self->group, self->rank ? 2 : 3, &sub),
                 SYNCBN_ERR_MISMATCH, "subgroups of 3", "subgroups of 2");
    EXPECT(!sub);
}

static void subgroups_go_by_size_colour_and_node(void **state)
{
    START_CLUSTER(3);
    assert_true(run_cluster_job(1, "001212", split_in_every_way, NULL));
}

static void keep_only_the_nodes_subgroup(struct rank *self)
{
    syncbn_group *parent = self->group;
    EXPECT_OK(syncbn_split_by_node(parent, &self->group));
    syncbn_leave(parent);
    hold_until_released(self);
    EXPECT_OK(simple_reduce(self->group, "bn"));
}

static void a_subgroup_within_a_node_needs_no_network(void **state)
{
    START_CLUSTER(3);
    struct job *job = cluster_job(2, "0101", NULL);
    job_start(job, keep_only_the_nodes_subgroup);
    job_await(job, READY, 4);
    EVENTUALLY(json_number(node_group(0), "size") == 2);
    json_t *group = node_group(0);
    assert_true(json_is_null(json_at(group, "coordinator")));
    assert_int_equal(json_array_size(json_at(group, "nodes")), 1);
    /* UCX would have a thread. */
    assert_int_equal(proc_number((pid_t)json_number(group, "worker_pid"), "status", "Threads:"), 1);
    assert_int_equal(node_open_ports(0, NULL, 0), 0);
    switch_cut(0, true);
    node_stop(2, SIGKILL);
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
    switch_cut(0, false);
}

#define ON_NODES(count, placement)                                                                 \
    {                                                                                              \
        "results_are_right_and_the_same_bits_in_every_run (" #count " nodes)",                     \
            results_are_right_and_the_same_bits_in_every_run, NULL, cluster_finish,                \
            &(struct layout)                                                                       \
        {                                                                                          \
            count, placement                                                                       \
        }                                                                                          \
    }

int main(void)
{
    cluster_prepare(MOST_HOSTS);
    const struct CMUnitTest tests[] = {
        ON_NODES(2, "0011"),
        ON_NODES(3, "2012000"),
        ON_NODES(5, "403121030"),
        ON_NODES(16, "0123456789abcdef3f"),
        CLUSTER_TEST(the_bits_depend_on_the_placement_and_not_on_the_hosts),
        CLUSTER_TEST(whole_layers_equal_one_process),
        CLUSTER_TEST(many_groups_run_at_once_over_different_nodes),
        CLUSTER_TEST(daemons_may_start_in_any_order),
        CLUSTER_TEST(nodes_may_use_names_wildcards_and_ipv6),
        CLUSTER_TEST(a_coordinator_may_go_by_another_name_than_its_own),
        CLUSTER_TEST(nothing_assumes_tcp),
        CLUSTER_TEST(status_shows_who_is_where),
        CLUSTER_TEST(subgroups_go_by_size_colour_and_node),
        CLUSTER_TEST(a_subgroup_within_a_node_needs_no_network),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
