/* An exchange beside Open MPI's all-reduce, over shared memory and over the same links. */
#include "tests/bench/bench.h"
#include "tests/support/cluster.h"
#include "tests/support/process.h"

#include <stdlib.h>
#include <string.h>

/* Open MPI yields, as it should where cores are short, and tries each of its ways. */
#define MPI_SETTINGS                                                                               \
    "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 "              \
    "--mca plm_rsh_no_tree_spawn 1 --mca oob_tcp_if_include eth0 --mca btl_tcp_if_include eth0 "   \
    "--mca pml ob1 --mca btl self,vader,tcp --mca btl_vader_eager_limit 16384 --mca "              \
    "coll_tuned_use_dynamic_rules 1"

static const struct {
    const char *name, *settings;
} ways[] = {
    {"default", ""},
    {"by node", "--mca coll_han_priority 100"},
    {"shared memory", "--mca coll_sm_priority 100"},
    {"linear", "--mca coll_tuned_allreduce_algorithm 1"},
    {"tree", "--mca coll_tuned_allreduce_algorithm 2"},
    {"doubling", "--mca coll_tuned_allreduce_algorithm 3"},
};

/* It takes the place of ssh. */
static void write_agent(const char *path)
{
    char script[4096] = "#!/bin/sh\nhost=$1; shift\ncase $host in\n", entrance[256];
    size_t used = strlen(script);
    for (int node = 0; node < BENCH_NODES; node++)
        used +=
            snprintf(script + used, sizeof script - used,
                     "node-%d) SYNCBN_SOCKET=%s exec %s sh -c \"$*\" ;;\n", node,
                     nodes[node].daemon.socket, switch_entrance(node, entrance, sizeof entrance));
    snprintf(script + used, sizeof script - used, "esac\n");
    write_file(path, script, 0700);
}

/* Returns the row, or NULL. */
static json_t *run_one_way(const char *agent, int count, int each, int way)
{
    char id[SYNCBN_ID_MAX], command[2048], hosts[128] = "";
    EXPECT_OK(syncbn_new_id_at(id, nodes[0].address));
    setenv("SYNCBN_GROUP", id, 1);
    for (int node = 0; node < count; node++)
        format_text(hosts + strlen(hosts), 32, ",node-%d:%d", node, each);
    const char *row = count == 1
                          ? TEXT("Exchange '256 channels, %d ranks (%s)' 0.5", each, ways[way].name)
                          : TEXT("'Exchange across nodes' '%d nodes of %d ranks (%s)' 0.667", count,
                                 each, ways[way].name);
    format_text(command, sizeof command,
                "timeout 120 mpirun " MPI_SETTINGS " %s --mca plm_rsh_agent %s -x SYNCBN_GROUP "
                "--host %s -n %d %s %s",
                ways[way].settings, agent, hosts + 1, count * each, built("tests/bench-mpi"), row);
    const struct outcome *outcome = RUN(agent, "node-0", command);
    /* mpirun may print warnings around it. */
    const char *line = outcome->status == 0 ? strstr(outcome->output, "{\"work\"") : NULL;
    json_t *result = line ? json_loads(line, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    if (!result)
        fputs(outcome->output, stderr);
    return result;
}

static double median_of_theirs(json_t *row)
{
    double rounds[MOST_ROUNDS];
    const json_t *list = json_at(row, "theirs/rounds");
    for (size_t round = 0; round < json_array_size(list); round++)
        rounds[round] = json_number_value(json_array_get(list, round));
    return quantile(rounds, (int)json_array_size(list), 0.5);
}

static bool measure(const char *agent, int count, int each)
{
    json_t *best = NULL;
    for (int way = 0; way < COUNT_OF(ways); way++) {
        json_t *row = run_one_way(agent, count, each, way);
        if (!row)
            return false;
        bool is_better = !best || median_of_theirs(row) < median_of_theirs(best);
        json_decref(is_better ? best : row);
        best = is_better ? row : best;
    }
    json_dumpf(best, stdout, JSON_COMPACT | JSON_REAL_PRECISION(6));
    printf("\n");
    json_decref(best);
    return true;
}

bool bench_mpi(void)
{
    cluster_prepare(BENCH_NODES);
    if (!cluster_begin(BENCH_NODES, ""))
        return false;
    const char *agent = TEXT("%s-agent", cluster_key_file());
    write_agent(agent);
    /* Open MPI cannot cope with an interface that has two addresses. */
    for (int node = 0; node < BENCH_NODES; node++)
        EXPECT(RUN(agent, TEXT("node-%d", node),
                   TEXT("PATH=$PATH:/usr/sbin; ip address flush dev eth0; ip address add "
                        "10.77.0.%d/24 dev eth0",
                        node + 1))
                   ->status == 0);
    cluster_start();
    bool succeeded = measure(agent, 1, 4) && measure(agent, 1, 8) && measure(agent, 2, 2) &&
                     measure(agent, BENCH_NODES, 2);
    return cluster_finish(NULL) == 0 && succeeded;
}
