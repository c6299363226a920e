/* An exchange across nodes, beside Open MPI's all-reduce over the same links. */
#include "tests/bench/bench.h"
#include "tests/support/cluster.h"
#include "tests/support/process.h"

#include <stdlib.h>
#include <string.h>

/* Open MPI yields, as it should where cores are short, and tries each of its ways. */
#define MPI_SETTINGS                                                                               \
    "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 "              \
    "--mca plm_rsh_no_tree_spawn 1 --mca oob_tcp_if_include eth0 --mca btl_tcp_if_include eth0 "   \
    "--mca pml ob1 --mca btl self,vader,tcp"

static const struct {
    const char *name, *settings;
} ways[] = {
    {"default", ""},
    {"by node (han)", "--mca coll_han_priority 100"},
    {"reduce, broadcast",
     "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 2"},
    {"recursive doubling",
     "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 3"},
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

static bool measure(const char *agent, int count, int way)
{
    static const char hosts[] = "node-0:2,node-1:2,node-2:2,node-3:2";
    char id[SYNCBN_ID_MAX], command[2048];
    EXPECT_OK(syncbn_new_id_at(id, nodes[0].address));
    setenv("SYNCBN_GROUP", id, 1);
    format_text(command, sizeof command,
                "timeout 120 mpirun " MPI_SETTINGS " %s --mca plm_rsh_agent %s -x SYNCBN_GROUP "
                "--host %.*s -n %d %s",
                ways[way].settings, agent, 9 * count - 1, hosts, 2 * count,
                built("tests/bench-mpi"));
    const struct outcome *outcome = RUN(agent, "node-0", command);
    printf("%5d  %-18s  %s", count, ways[way].name, outcome->output);
    return outcome->status == 0;
}

bool bench_nodes(void)
{
    printf("\nAn exchange of 256 channels, with 2 ranks a node (target: a ratio of at most 1)\n");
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
    printf("nodes  Open MPI's way      syncbn us  Open MPI us  ratio\n");
    bool succeeded = true;
    for (int count = 2; count <= BENCH_NODES; count *= 2)
        for (int way = 0; way < COUNT_OF(ways); way++)
            succeeded = succeeded && measure(agent, count, way);
    return cluster_finish(NULL) == 0 && succeeded;
}
