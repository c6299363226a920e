#include "tests/support/cluster.h"

#include "tests/support/process.h"

#include <arpa/inet.h>
#include <linux/securebits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

struct node nodes[MOST_HOSTS];

static enum { NO_NETWORK, ON_SWITCH, ON_LOOPBACK } network;
static int ports[MOST_HOSTS];
static char directory[64], key_file[96];
static const char *daemon_program = "bin/syncbnd";

void cluster_prepare(int hosts)
{
    if (hosts == 0)
        network = ON_LOOPBACK;
    else if (network != ON_SWITCH)
        network = switch_create(hosts) ? ON_SWITCH : NO_NETWORK;
}

void cluster_choose_daemon(const char *program)
{
    if (!program)
        return;
    daemon_program = program;
    if (access(built(program), F_OK) != 0) {
        printf("ok # SKIP %s, since the wheel's UCX needs micromamba to fetch it\n", program);
        exit(EXIT_SUCCESS);
    }
}

static void prepare_daemon(const struct test_daemon *daemon)
{
    const struct node *node = (const struct node *)daemon;
    for (int i = 0; i < COUNT_OF(node->environment) && node->environment[i]; i++)
        putenv((char *)node->environment[i]);
    if (network != ON_SWITCH)
        return;
    if (!node->on_bridge)
        switch_enter((int)(node - nodes));
    /* As an ordinary user: root's powers could hide what the product cannot do without them. */
    EXPECT(prctl(PR_SET_SECUREBITS, SECBIT_NOROOT) == 0 &&
           prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0) == 0);
}

/* The caller closes the socket, once it has all the ports that it needs. */
static int reserve_port(int *port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    EXPECT(bind(holder, (struct sockaddr *)&address, sizeof address) == 0 &&
           getsockname(holder, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    *port = ntohs(address.sin_port);
    return holder;
}

bool cluster_begin(int count, const char *extra)
{
    if (network == NO_NETWORK)
        return false;
    format_text(directory, sizeof directory, "/tmp/syncbn-key-XXXXXX");
    EXPECT(mkdtemp(directory));
    format_text(key_file, sizeof key_file, "%s/key", directory);
    EXPECT(SYNCBNCTL("keygen", key_file)->status == 0);
    int holders[MOST_HOSTS];
    for (int node = 0; node < count; node++) {
        nodes[node] = (struct node){.exists = true};
        daemon_set_up(&nodes[node].daemon);
        nodes[node].daemon.prepare = prepare_daemon;
        nodes[node].daemon.program = daemon_program;
        ports[node] = CLUSTER_PORT;
        holders[node] = network == ON_LOOPBACK ? reserve_port(&ports[node]) : -1;
        node_configure(node, network == ON_LOOPBACK ? "127.0.0.1" : TEXT("10.77.0.%d", node + 1),
                       key_file, extra);
    }
    for (int node = 0; node < count && network == ON_LOOPBACK; node++)
        close(holders[node]);
    return true;
}

const char *cluster_key_file(void)
{
    return key_file;
}

void node_configure(int node, const char *listen, const char *key, const char *extra)
{
    format_text(nodes[node].address, sizeof nodes[node].address, "%s:%d", listen, ports[node]);
    daemon_configure(&nodes[node].daemon, TEXT("[cluster]\nlisten = %s\nkey_file = %s\n%s\n",
                                               nodes[node].address, key, extra));
}

void node_start(int node)
{
    daemon_launch(&nodes[node].daemon);
}

void cluster_start(void)
{
    for (int node = 0; node < MOST_HOSTS && nodes[node].exists; node++)
        node_start(node);
}

void node_stop(int node, int signal)
{
    daemon_end(&nodes[node].daemon, signal);
}

int cluster_finish(void **state)
{
    bool clean = true;
    if (!nodes[0].exists)
        return 0;
    for (int node = 0; node < MOST_HOSTS && nodes[node].exists; node++) {
        clean = daemon_tear_down(&nodes[node].daemon) && clean;
        nodes[node].exists = false;
    }
    return RUN("rm", "-r", directory)->status == 0 && clean ? 0 : -1;
}

const char *node_log(int node)
{
    return daemon_log_of(&nodes[node].daemon);
}

json_t *node_group(int node)
{
    return json_at(daemon_status_of(&nodes[node].daemon), "groups/0");
}

static int add_open_ports(int node, const char *table, struct open_port *found, int count, int most)
{
    enum { LISTENING = 0x0a };
    for (const char *line = read_proc(nodes[node].daemon.pid, table);
         (line = strchr(line, '\n'));) {
        const char *local = strchr(++line, ':');
        if (!local)
            break;
        size_t digits = strcspn(local += 2, ":");
        char *rest;
        int port = (int)strtol(local + digits + 1, &rest, 16);
        if (strtol(strchr(rest + 1, ' '), NULL, 16) != LISTENING || port == ports[node])
            continue;
        uint32_t words[4] = {0};
        for (size_t i = 0; i < digits / 8; i++)
            words[i] = (uint32_t)strtoul(TEXT("%.8s", local + 8 * i), NULL, 16);
        EXPECT(count < most);
        inet_ntop(digits == 8 ? AF_INET : AF_INET6, words, found[count].ip, sizeof found->ip);
        found[count++].port = port;
    }
    return count;
}

int node_open_ports(int node, struct open_port *found, int most)
{
    return add_open_ports(node, "net/tcp6", found, add_open_ports(node, "net/tcp", found, 0, most),
                          most);
}

struct job *cluster_job(int coordinator, const char *placement, const void *argument)
{
    struct job *job = job_create((int)strlen(placement), argument);
    EXPECT_OK(syncbn_new_id_at(job->id, nodes[coordinator].address));
    for (int rank = 0; rank < job->size; rank++)
        job->sockets[rank] = nodes[strtol(TEXT("%c", placement[rank]), NULL, 16)].daemon.socket;
    return job;
}

bool run_cluster_job(int coordinator, const char *placement, rank_main *main, const void *argument)
{
    struct job *job = cluster_job(coordinator, placement, argument);
    job_start(job, main);
    return job_finish(job);
}

pid_t node_worker(int node)
{
    pid_t worker = (pid_t)json_number(node_group(node), "worker_pid");
    EXPECT(worker > 0);
    return worker;
}
