/* A group finds a transport, whatever the fabric and the job's settings are. An argument names
 * another daemon in the build, whose workers have the wheel's UCX. */
#include "tests/support/cluster.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum milestone { STEPPED, RELEASED };
enum { NODES = 3, STEPS_A_ROUND = 8 };
#define PLACEMENT "0121"
#define OPENED "the stand-in port is opened"
#define FELL_BACK "uses TCP between nodes: "

static bool has_wheels_ucx;
static void (*enter_host)(const struct test_daemon *);

/* What a node has beyond `struct node`. */
static struct extras {
    const char *port_fault; /* NULL for no port; tests/sim/verbs/verbs.c lists them */
    int port_subnet;
    bool has_real_verbs; /* which finds the port's files, and no driver for it */
    int input[2];        /* a private daemon's pipe */
} extras[NODES];

/* The files by which UCX and libibverbs know a port, for this process and its children. $0 is a
 * spare folder. */
static const char port_files[] =
    "mount -t tmpfs none $0; cd $0; mkdir -p dev/shm dev/infiniband class/net; "
    "for name in null urandom; do touch dev/$name; mount --bind /dev/$name dev/$name; done; "
    "touch dev/infiniband/uverbs0; mount --bind /dev/null dev/infiniband/uverbs0; "
    "mount --bind /sys/class/net class/net; gid=class/infiniband/standin0/ports/1/gid_attrs; "
    "mkdir -p $gid/types $gid/ndevs; echo RoCE v2 >$gid/types/0; echo roce0 >$gid/ndevs/0; "
    "verbs=class/infiniband_verbs; mkdir -p $verbs/uverbs0; echo 6 >$verbs/abi_version; "
    "echo standin0 >$verbs/uverbs0/ibdev; echo 1:3 >$verbs/uverbs0/dev; "
    "mount --rbind class /sys/class; mount --rbind dev /dev; cd /; umount -l $0";

static void prepare_daemon(const struct test_daemon *daemon)
{
    int node = (int)((const struct node *)daemon - nodes);
    if (extras[node].port_fault || extras[node].has_real_verbs) {
        /* The files go in a copy of the host's mounts, which the daemon must then not leave. */
        switch_enter(node);
        EXPECT(unshare(CLONE_NEWNS) == 0);
        EXPECT(RUN("sh", "-ec", port_files, daemon->directory)->status == 0);
        nodes[node].on_bridge = true;
    }
    if (extras[node].port_fault) {
        setenv("LD_PRELOAD", built("tests/sim/libverbs-stand-in.so"), 1);
        setenv("IBV_STAND_IN", extras[node].port_fault, 1);
        setenv("IBV_STAND_IN_ADDRESS", TEXT("10.88.%d.%d", extras[node].port_subnet, node + 1), 1);
    }
    /* The sanitizer's runtime would refuse to come after a preloaded library. */
    setenv("ASAN_OPTIONS", "verify_asan_link_order=0", 1);
    enter_host(daemon);
}

static void begin(int count)
{
    BEGIN_CLUSTER(count, "");
    memset(extras, 0, sizeof extras);
    enter_host = nodes[0].daemon.prepare;
    for (int node = 0; node < count; node++)
        nodes[node].daemon.prepare = prepare_daemon;
}

static void become_private_daemon(const struct test_daemon *daemon)
{
    prepare_daemon(daemon);
    dup2(extras[(const struct node *)daemon - nodes].input[0], STDIN_FILENO);
    become_program(daemon->log,
                   (const char *[]){built(daemon->program), "--private", "--socket", daemon->socket,
                                    "--config", daemon->config, "--log-level", "info", NULL});
}

static void start_private(int node)
{
    EXPECT(pipe2(extras[node].input, O_CLOEXEC) == 0);
    nodes[node].daemon.prepare = become_private_daemon;
    node_start(node);
    nodes[node].daemon.prepare = prepare_daemon;
    close(extras[node].input[0]);
}

/* A private daemon ends once its input has closed. */
static int finish(void **state)
{
    int status = 0;
    for (int node = 0; node < NODES; node++) {
        if (!extras[node].input[1])
            continue;
        close(extras[node].input[1]);
        status |= wait_for_child(nodes[node].daemon.pid);
        extras[node].input[1] = nodes[node].daemon.pid = 0;
    }
    return cluster_finish(state) || status ? -1 : 0;
}

static int count_in_log(int node, const char *text)
{
    int count = 0;
    for (const char *at = node_log(node); (at = strstr(at, text)); at++)
        count++;
    return count;
}

/* The ranks rest after each round, so that the test can look at the group, or disturb it. */
static void work_in_rounds(struct rank *self)
{
    uint32_t hash = 0;
    for (int round = 0; round < *(const int *)self->job->argument; round++) {
        for (int step = 0; step < STEPS_A_ROUND; step++)
            hash = workload_step(self->group, round * STEPS_A_ROUND + step, hash);
        job_reach(self->job, STEPPED);
        job_await(self->job, RELEASED, round + 1);
    }
    self->job->numbers[self->rank] = hash;
}

static void await_round(struct job *job)
{
    job_await(job, STEPPED, (job->milestones[RELEASED] + 1) * job->size);
}

static struct job *start_job(const char *placement, int count)
{
    static int rounds;
    rounds = count;
    struct job *job = cluster_job(0, placement, &rounds);
    job->timeout = 25;
    job_start(job, work_in_rounds);
    await_round(job);
    return job;
}

static void run_next_round(struct job *job)
{
    job_reach(job, RELEASED);
    await_round(job);
}

static uint32_t finish_job(struct job *job)
{
    for (int round = job->milestones[RELEASED]; round < *(const int *)job->argument; round++)
        job_reach(job, RELEASED);
    return workload_finish(job);
}

static const char *fallback_on(int node)
{
    json_t *group = node_group(node);
    EXPECT(group);
    return json_text(group, "tcp_fallback");
}

static uint32_t hash_without_a_port(const char *placement, int rounds)
{
    begin(NODES);
    cluster_start();
    struct job *job = start_job(placement, rounds);
    assert_string_equal(fallback_on(1), "");
    uint32_t hash = finish_job(job);
    assert_int_equal(count_in_log(1, FELL_BACK), 0);
    assert_int_equal(finish(NULL), 0);
    return hash;
}

static const struct {
    const char *name, *cause;
} faults[] = {{"no-queue-pairs", "Operation not supported"},
              {"no-locked-memory", "Cannot allocate memory"}};

static void fail_to_join(struct rank *self)
{
    EXPECT_ERROR(rank_join(self), SYNCBN_ERR_NETWORK,
                 "on node-1, UCX cannot start: ", self->job->argument);
    EXPECT(!strstr(syncbn_last_error(), "eth0"));
}

static void an_operators_choice_fails_with_the_cause(void **state)
{
    static const char *const choices[] = {"UCX_TLS=ib,tcp", "UCX_NET_DEVICES=all"};
    for (int i = 0; i < COUNT_OF(faults); i++) {
        begin(2);
        extras[1].port_fault = faults[i].name;
        nodes[0].environment[0] = nodes[1].environment[0] = choices[i];
        cluster_start();
        struct job *job = cluster_job(0, "01", faults[i].cause);
        for (int rank = 0; rank < job->size; rank++)
            job_start_unjoined(job, rank, fail_to_join);
        assert_true(job_finish(job));
        assert_int_equal(finish(state), 0);
    }
}

static void expect_all_on_tcp(int count, const char *cause)
{
    for (int node = 0; node < count; node++) {
        assert_contains(fallback_on(node), cause);
        EVENTUALLY(count_in_log(node, FELL_BACK) > 0);
        assert_int_equal(count_in_log(node, FELL_BACK), 1);
        EXPECT_TEXT(strstr(node_log(node), FELL_BACK), cause);
        EXPECT_TEXT(SYNCBNCTL("status", "--socket", nodes[node].daemon.socket)->output,
                    "over TCP: ", cause);
    }
}

static void a_port_that_does_not_open_puts_all_nodes_on_tcp(void **state)
{
    uint32_t wanted = hash_without_a_port(PLACEMENT, 1);
    for (int i = 0; i < 2 * COUNT_OF(faults); i++) {
        bool is_everywhere = i % 2;
        begin(NODES);
        for (int node = is_everywhere ? 0 : NODES - 1; node < NODES; node++)
            extras[node].port_fault = faults[i / 2].name;
        cluster_start();
        struct job *job = start_job(PLACEMENT, 1);
        expect_all_on_tcp(NODES, faults[i / 2].cause);
        if (!is_everywhere)
            assert_contains(fallback_on(0), "on node-2, UCX cannot start: ");
        assert_int_equal(finish_job(job), wanted);
        assert_int_equal(finish(state), 0);
    }
}

static void the_port_is_not_tried_again_after_restarts(void **state)
{
    enum { ROUNDS = 4 };
    uint32_t wanted = hash_without_a_port(PLACEMENT, ROUNDS);
    begin(NODES);
    extras[1].port_fault = faults[0].name;
    cluster_start();
    struct job *job = start_job(PLACEMENT, ROUNDS);
    int openings = count_in_log(1, OPENED);
    assert_true(openings > 0);

    kill_and_await(node_worker(1));
    run_next_round(job);
    expect_all_on_tcp(NODES, faults[0].cause);

    node_stop(0, SIGKILL);
    node_start(0);
    run_next_round(job);
    for (int node = 1; node < NODES; node++)
        assert_int_equal(count_in_log(node, FELL_BACK), 1);

    for (int node = 0; node < NODES; node++)
        node_stop(node, SIGKILL);
    cluster_start();
    run_next_round(job);
    for (int node = 0; node < NODES; node++)
        assert_contains(fallback_on(node), "before a daemon was restarted");
    assert_int_equal(count_in_log(1, OPENED), openings);
    assert_int_equal(finish_job(job), wanted);
}

static void a_fabric_that_opens_and_carries_nothing_is_given_up(void **state)
{
    uint32_t wanted = hash_without_a_port("01", 1);
    begin(2);
    for (int node = 0; node < 2; node++) {
        extras[node].port_fault = "silent";
        switch_run(node, "ip address replace 10.88.0.$n/24 dev roce0");
    }
    cluster_start();
    struct job *job = start_job("01", 1);
    expect_all_on_tcp(2, "did not connect");
    assert_int_equal(count_in_log(0, "shmget"), 0);
    assert_int_equal(finish_job(job), wanted);
}

static void workers_that_connect_and_keep_dying_go_on_over_tcp(void **state)
{
    begin(2);
    cluster_start();
    struct job *job = start_job("01", 2);
    int deaths = 0;
    for (; !*fallback_on(1); deaths++) {
        /* The neighbour's complaints would lead to TCP too. */
        freeze(node_worker(0));
        kill_and_await(node_worker(1));
        EVENTUALLY(count_in_log(1, "goes on from exchange") > deaths &&
                   count_in_log(0, "goes on from exchange") > deaths);
    }
    assert_true(deaths > 1);
    expect_all_on_tcp(2, "was killed by signal 9");
    finish_job(job);
}

/* Without the netmasks UCX would take the other port for reachable, and dial it in vain. */
static void ucx_sees_that_roce_ports_are_on_different_subnets(void **state)
{
    begin(2);
    for (int node = 0; node < 2; node++) {
        extras[node] = (struct extras){"silent", .port_subnet = node + 1};
        switch_run(node, "ip address flush dev roce0; ip address add 10.88.$n.$n/24 dev roce0");
        nodes[node].environment[0] = "UCX_IB_ROCE_LOCAL_SUBNET=y";
        /* The ports then stay open to be counted, and nothing denies one on another address. */
        nodes[node].environment[1] = "SYNCBN_WORKER_SANDBOX=off";
    }
    cluster_start();
    struct job *job = start_job("01", 1);
    for (int node = 0; node < 2; node++) {
        struct open_port ports[4];
        assert_string_equal(fallback_on(node), "");
        assert_true(count_in_log(node, OPENED) > 0);
        assert_int_equal(node_open_ports(node, ports, COUNT_OF(ports)), 1);
        assert_string_equal(ports[0].ip, TEXT("10.77.0.%d", node + 1));
    }
    finish_job(job);
}

/* The nodes' addresses are those of their ports, but are routed through eth0. Only TCP may take the
 * neighbour for reachable, or the silent port would be dialled. */
static void roce_still_goes_by_its_routes(void **state)
{
    begin(2);
    for (int node = 0; node < 2; node++) {
        extras[node] = (struct extras){"silent", .port_subnet = node + 1};
        switch_run(node, "ip address flush dev roce0; ip address add 10.88.$n.$n/24 dev roce0; "
                         "ip route replace 10.88.$((3 - n)).0/24 via 10.77.0.$((3 - n))");
        node_configure(node, TEXT("10.88.%d.%d", node + 1, node + 1), cluster_key_file(), "");
        /* Before 1.19, UCX looks at no routes. */
        nodes[node].environment[0] = has_wheels_ucx ? NULL : "UCX_IB_ROCE_LOCAL_SUBNET=y";
    }
    cluster_start();
    struct job *job = start_job("01", 1);
    for (int node = 0; node < 2; node++) {
        assert_string_equal(fallback_on(node), "");
        assert_true(count_in_log(node, OPENED) > 0);
    }
    finish_job(job);
}

static void the_wheel_passes_over_other_adapters_in_silence(void **state)
{
    begin(2);
    extras[0].has_real_verbs = extras[1].has_real_verbs = true;
    nodes[1].environment[0] = "IBV_SHOW_WARNINGS=1";
    cluster_start();
    struct job *job = start_job("01", 1);
    assert_string_equal(fallback_on(0), "");
    finish_job(job);
    assert_int_equal(count_in_log(0, "libibverbs") + count_in_log(0, "UCX "), 0);
    /* A kernel with RDMA lists its own adapters instead. */
    if (access("/sys/class/infiniband", F_OK) == 0)
        SKIP("libibverbs does not see the port");
    assert_true(count_in_log(1, "driver found for standin0") > 0);
}

static void exchange_when_released(struct rank *self)
{
    job_reach(self->job, STEPPED);
    job_await(self->job, RELEASED, self->rank + 1);
    EXPECT_OK(simple_reduce(self->group, "bn"));
    job_reach(self->job, STEPPED);
    job_await(self->job, RELEASED, self->job->size + 1);
}

/* Nothing else is left to wake the first worker: it has reported the wait, and neither its daemon's
 * heartbeats nor UCX's timer come. */
static void a_late_neighbour_is_heard_on_a_lane_without_events(void **state)
{
    begin(2);
    nodes[0].environment[0] = TEXT("LD_PRELOAD=%s", built("tests/sim/libno-events.so"));
    nodes[0].environment[1] = "UCX_KEEPALIVE_INTERVAL=3600s";
    cluster_start();
    struct job *job = cluster_job(1, "01", NULL);
    job_start(job, exchange_when_released);
    job_await(job, STEPPED, 2);
    assert_true(count_in_log(0, "an interface has no events") > 0);
    pid_t worker = node_worker(0);
    job_reach(job, RELEASED);
    EVENTUALLY(json_is_object(json_at(node_group(1), "waiting")));
    freeze(nodes[0].daemon.pid);
    EVENTUALLY(is_asleep(worker));
    job_reach(job, RELEASED);
    EVENTUALLY(job->milestones[STEPPED] == 4);
    kill(nodes[0].daemon.pid, SIGCONT);
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

static void nccl_ib_disable_on_one_node_keeps_all_off_verbs(void **state)
{
    for (int is_private = 0; is_private < 2; is_private++) {
        begin(2);
        nodes[is_private].environment[0] = "NCCL_IB_DISABLE=1";
        for (int node = 0; node < 2; node++) {
            extras[node].port_fault = "silent";
            (is_private ? start_private : node_start)(node);
        }
        struct job *job = start_job("01", 1);
        for (int node = 0; node < 2; node++) {
            assert_string_equal(fallback_on(node),
                                TEXT("NCCL_IB_DISABLE is set on node-%d", is_private));
            assert_int_equal(count_in_log(node, OPENED), 0);
        }
        finish_job(job);
        assert_int_equal(finish(state), 0);
    }
}

/* The variables are those of nodes 0 and 1. */
static const struct settings {
    const char *variables[2][4];
    const char *cause; /* "" if UCX takes them, and NULL if that depends on its release */
} jobs_settings[] = {
#define BOTH(...)                                                                                  \
    {                                                                                              \
        {__VA_ARGS__},                                                                             \
        {                                                                                          \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }
    {BOTH("UCX_NET_DEVICES=mlx5_0:1"), "mlx5_0:1"},
    {BOTH("UCX_NET_DEVICES=lo"), "UCX cannot start"},
    {BOTH("UCX_TLS=rc,sm,cuda_copy"), "UCX cannot start"},
    {BOTH("UCX_TLS=self,sm"), "UCX cannot start"},
    {BOTH("UCX_TLS=self", "UCX_SELF_DEVICES=all"), "UCX cannot connect"},
    {BOTH("UCX_TLS=tcp,sm,self", "UCX_NET_DEVICES=eth0", "UCX_RNDV_THRESH=1"), ""},
    {{{"UCX_TLS=tcp"}, {"UCX_TLS=tcp,self"}}, "UCX_TLS=tcp,self"},
    {{{NULL}, {"UCX_TCP_TX_SEG_SIZE=8k", "UCX_UNIFIED_MODE=y"}}, "UCX_TCP_TX_SEG_SIZE=8k"},
    {{{"UCX_PROTO_ENABLE=y", "UCX_MAX_EAGER_RAILS=2"}, {"UCX_PROTO_ENABLE=n"}}, NULL},
    {BOTH("UCX_TCP_AF_PRIO=inet6"), "UCX cannot start"},
    {BOTH("UCX_RNDV_SCHEME=of_a_later_release"), "UCX cannot start"},
    {BOTH("UCX_TCP_PORT_RANGE=20000:20099"), NULL},
    {BOTH("UCX_LOG_LEVEL=verbose"), NULL},
    {BOTH("UCX_LOG_FILE=/no/such/folder/ucx.log"), NULL},
    {BOTH("UCX_LOG_FILE_SIZE=1"), NULL},
    {BOTH("UCX_LOG_FILE_ROTATE=4294967295"), NULL},
    {BOTH("UCX_LOG_LEVEL_TRIGGER=warn", "UCX_NET_DEVICES=mlx5_0:1"), NULL},
    {BOTH("UCX_MEM_MMAP_HOOK_MODE=other", "UCX_ERROR_SIGNALS=other"), NULL},
    {BOTH("LD_PRELOAD=/no/such/libmpi-profiler.so", "LD_LIBRARY_PATH=/no/such/lib::lib"), ""},
    {BOTH("NCCL_SOCKET_IFNAME=ib0", "NCCL_IB_HCA=mlx5", "NCCL_IB_DISABLE=0"), ""},
};

static void run_under(const struct settings *settings, uint32_t alone, uint32_t together)
{
    expect_context("under %s", settings->variables[1][0]);
    begin(2);
    for (int node = 0; node < 2; node++) {
        memcpy(nodes[node].environment, settings->variables[node], sizeof *settings->variables);
        start_private(node);
    }
    struct job *job = start_job("01", 1);
    if (settings->cause && *settings->cause)
        expect_all_on_tcp(2, settings->cause);
    else if (settings->cause)
        EXPECT(!*fallback_on(0));
    EXPECT(finish_job(job) == together);
    EVENTUALLY(!node_group(1));
    job = start_job("11", 1);
    EXPECT(!*fallback_on(1));
    EXPECT(finish_job(job) == alone);
    EXPECT(finish(NULL) == 0);
    expect_context("%s", "");
}

static void no_setting_of_a_job_stops_its_private_daemons(void **state)
{
    uint32_t alone = hash_without_a_port("11", 1), together = hash_without_a_port("01", 1);
    for (int i = 0; i < COUNT_OF(jobs_settings); i++)
        run_under(&jobs_settings[i], alone, together);
}

static void nor_does_a_ucx_of_its_own_that_cannot_be_loaded(void **state)
{
    uint32_t alone = hash_without_a_port("11", 1), together = hash_without_a_port("01", 1);
    char folder[] = "/tmp/syncbn-test-XXXXXX";
    assert_non_null(mkdtemp(folder));
    write_file(TEXT("%s/libucp.so.0", folder), "", 0644);
    const char *path = TEXT("LD_LIBRARY_PATH=/no/such/lib:%s:/nor/this", folder);
    /* The wheel's worker looks beside itself first. */
    const char *cause = has_wheels_ucx ? "" : "exited with status 127";
    run_under(&(struct settings){{{NULL}, {path}}, cause}, alone, together);
    assert_int_equal(RUN("rm", "-r", folder)->status, 0);
}

/* Each host gets the network interface of its RoCE port. */
static int add_interfaces(void **state)
{
    bool has_network = cluster_begin(1, "");
    for (int node = 0; node < NODES && has_network; node++)
        switch_run(node, "ip link add roce0 type veth peer name roce1; "
                         "ip link set roce0 up; ip link set roce1 up");
    return cluster_finish(state);
}

int main(int argc, char **argv)
{
    has_wheels_ucx = argc > 1;
    if (!has_wheels_ucx)
        cmocka_set_skip_filter("the_wheel_*");
    cluster_choose_daemon(argv[1]);
    cluster_prepare(NODES);
#define FABRIC_TEST(test) cmocka_unit_test_teardown(test, finish)
    const struct CMUnitTest tests[] = {
        FABRIC_TEST(an_operators_choice_fails_with_the_cause),
        FABRIC_TEST(a_port_that_does_not_open_puts_all_nodes_on_tcp),
        FABRIC_TEST(the_port_is_not_tried_again_after_restarts),
        FABRIC_TEST(a_fabric_that_opens_and_carries_nothing_is_given_up),
        FABRIC_TEST(workers_that_connect_and_keep_dying_go_on_over_tcp),
        FABRIC_TEST(ucx_sees_that_roce_ports_are_on_different_subnets),
        FABRIC_TEST(roce_still_goes_by_its_routes),
        FABRIC_TEST(the_wheel_passes_over_other_adapters_in_silence),
        FABRIC_TEST(a_late_neighbour_is_heard_on_a_lane_without_events),
        FABRIC_TEST(nccl_ib_disable_on_one_node_keeps_all_off_verbs),
        FABRIC_TEST(no_setting_of_a_job_stops_its_private_daemons),
        FABRIC_TEST(nor_does_a_ucx_of_its_own_that_cannot_be_loaded),
    };
    return cmocka_run_group_tests(tests, add_interfaces, NULL);
}
