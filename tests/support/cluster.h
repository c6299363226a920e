/* Real daemons with one key, each on a host of the switch, and with no capabilities. */
#pragma once

#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/switch.h"

enum { CLUSTER_PORT = 7461 };

struct node {
    struct test_daemon daemon; /* first, so that the one is the other */
    bool exists;
    bool on_bridge;             /* and not on a host of its own */
    char address[64];           /* HOST:PORT, for ids */
    const char *environment[8]; /* NAME=value */
};

extern struct node nodes[MOST_HOSTS];

/* Call it first in main. If it fails, so does cluster_begin. With 0 hosts the nodes share this
 * machine's loopback interface instead. */
void cluster_prepare(int hosts);

/* Has the nodes run another daemon in the build, unless `program` is NULL. That daemon's workers
 * have the wheel's UCX. If it is missing, this reports a skip and exits. */
void cluster_choose_daemon(const char *program);

/* Gives `count` nodes a configuration, with `extra` at the end of [cluster], and starts none.
 * Returns false if there is no network for them. */
bool cluster_begin(int count, const char *extra);
void cluster_start(void);

/* For a cmocka test. */
#define START_CLUSTER(count)                                                                       \
    do {                                                                                           \
        BEGIN_CLUSTER(count, "");                                                                  \
        cluster_start();                                                                           \
    } while (0)
#define BEGIN_CLUSTER(count, extra)                                                                \
    if (!cluster_begin(count, extra))                                                              \
    SKIP("this user may not make network namespaces")

/* cmocka's tear-down. It fails unless every daemon stops cleanly. */
int cluster_finish(void **state);
#define CLUSTER_TEST(test) cmocka_unit_test_teardown(test, cluster_finish)

const char *cluster_key_file(void);

/* `listen` is without the port. */
void node_configure(int node, const char *listen, const char *key_file, const char *extra);
void node_start(int node);
void node_stop(int node, int signal);

/* Each of these lasts until its next call. */
const char *node_log(int node);
json_t *node_group(int node); /* the first in a fresh status, or NULL */

pid_t node_worker(int node); /* of that group */

/* Writes the TCP ports that listen on the node, but for the daemon's own, and returns how many. */
struct open_port {
    char ip[40];
    int port;
};
int node_open_ports(int node, struct open_port *found, int most);

/* `placement` has a character for each rank: its node, as a hexadecimal digit. */
struct job *cluster_job(int coordinator, const char *placement, const void *argument);
bool run_cluster_job(int coordinator, const char *placement, rank_main *main, const void *argument);

/* "rank 1 (pid 4711 on node-2)". */
#define RANK_ON(job, rank, node) TEXT("rank %d (pid %d on node-%d)", rank, (job)->pids[rank], node)
