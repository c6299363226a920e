/* Who gets in. The test's own process is a stranger on the bridge, at 10.77.0.254. */
#include "daemon/net/secure_stream.h"
#include "daemon/protocol/cluster_message.h"
#include "daemon/protocol/hello.h"
#include "tests/support/cluster.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

enum milestone { READY, RELEASED };

static struct sockaddr_in address_of(const char *ip, int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    EXPECT(inet_pton(AF_INET, ip, &address.sin_addr) == 1);
    return address;
}

static int open_socket(void)
{
    int link = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    EXPECT(setsockopt(link, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){30, 0},
                      sizeof(struct timeval)) == 0);
    return link;
}

/* -1 if it is refused. */
static int dial(const char *ip, int port)
{
    struct sockaddr_in address = address_of(ip, port);
    int link = open_socket();
    if (connect(link, (struct sockaddr *)&address, sizeof address) == 0)
        return link;
    EXPECT(errno == ECONNREFUSED);
    close(link);
    return -1;
}

/* Returns the bytes that came before the hang-up. */
static size_t expect_hang_up(int link)
{
    char bytes[4096];
    size_t total = 0;
    ssize_t length;
    while ((length = recv(link, bytes, sizeof bytes, 0)) > 0)
        total += length;
    EXPECT(length == 0 || errno == ECONNRESET);
    close(link);
    return total;
}

static void expect_working_cluster(void)
{
    static const struct workload workload = {.steps = 5};
    struct job *job = cluster_job(0, "01", &workload);
    job_start(job, workload_run);
    workload_finish(job);
}

static void hold_until_released(struct rank *self)
{
    job_reach(self->job, READY);
    job_await(self->job, RELEASED, 1);
    EXPECT_OK(simple_reduce(self->group, "secret.layer"));
}

static void without_a_cluster_there_is_no_port(void **state)
{
    BEGIN_CLUSTER(1, "");
    daemon_configure(&nodes[0].daemon, "[limits]\n");
    cluster_start();
    struct job *job = cluster_job(0, "00", NULL);
    EXPECT_OK(syncbn_new_id_at(job->id, NULL));
    job_start(job, hold_until_released);
    job_await(job, READY, 2);
    assert_int_equal(node_open_ports(0, NULL, 0), 0);
    assert_int_equal(dial("10.77.0.1", CLUSTER_PORT), -1);
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

/* With node 2's daemon stopped before the START, the others' workers wait with their ports open. */
static struct job *hold_up_the_set_up(void)
{
    struct job *job = cluster_job(0, "012", NULL);
    job_start_rank(job, 2, hold_until_released);
    EVENTUALLY(strcmp(json_text(node_group(2), "ranks/0/state"), "absent") == 0);
    freeze(nodes[2].daemon.pid);
    job_start_rank(job, 0, hold_until_released);
    job_start_rank(job, 1, hold_until_released);
    return job;
}

static void the_ucx_port_admits_no_stranger_and_closes_once_connected(void **state)
{
    static const char noise[100] = "\xff\xff\xff\xff\xff\xff\xff\xff";
    START_CLUSTER(3);
    struct job *job = hold_up_the_set_up();
    struct open_port ports[4];
    EVENTUALLY(node_open_ports(1, ports, COUNT_OF(ports)) > 0);
    assert_int_equal(node_open_ports(1, ports, COUNT_OF(ports)), 1);
    assert_string_equal(ports[0].ip, "10.77.0.2");
    for (int i = 0; i < 40; i++) {
        int link = dial(ports[0].ip, ports[0].port);
        send(link, noise, sizeof noise, MSG_NOSIGNAL);
        assert_int_equal(expect_hang_up(link), 0);
    }
    assert_contains(node_log(1), "turned away 10.77.0.254");
    kill(nodes[2].daemon.pid, SIGCONT);

    job_await(job, READY, 3);
    assert_int_equal(dial(ports[0].ip, ports[0].port), -1);
    for (int node = 0; node < 3; node++) {
        assert_int_equal(node_open_ports(node, NULL, 0), 0);
        pid_t worker = node_worker(node);
        assert_int_equal(proc_number(worker, "status", "\nSeccomp:"), 2);
        assert_int_equal(proc_number(worker, "status", "NoNewPrivs:"), 1);
        assert_int_equal(proc_number(nodes[node].daemon.pid, "status", "CapEff:"), 0);
        assert_null(strstr(node_log(node), "new worker"));
    }
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
}

static void strangers_at_the_daemons_port_get_nothing_and_stall_nobody(void **state)
{
    static int idlers[200];
    START_CLUSTER(2);
    for (int i = 0; i < COUNT_OF(idlers); i++)
        idlers[i] = dial("10.77.0.1", CLUSTER_PORT);
    uint8_t noise[3000];
    for (int i = 0; i < 50; i++) {
        randombytes_buf_deterministic(noise, sizeof noise,
                                      (uint8_t[randombytes_SEEDBYTES]){(uint8_t)i});
        if (i % 2)
            format_text((char *)noise, sizeof noise, "syncbn\r\n");
        int link = dial("10.77.0.1", CLUSTER_PORT);
        send(link, noise, sizeof noise, MSG_NOSIGNAL);
        expect_hang_up(link);
    }
    expect_working_cluster();
    for (int i = 0; i < COUNT_OF(idlers); i++)
        assert_int_equal(expect_hang_up(idlers[i]), STREAM_PREAMBLE_SIZE);
    assert_contains(node_log(0), "it is not a syncbnd");
    assert_true(strlen(node_log(0)) < 10000);
}

static void only_watch(struct rank *self)
{
    EXPECT_ERROR(simple_reduce(self->group, self->rank ? "secret.layer" : "other"),
                 SYNCBN_ERR_MISMATCH, "secret.layer");
}

static void control_traffic_shows_neither_the_id_nor_names(void **state)
{
    START_CLUSTER(2);
    struct sockaddr_ll port = {.sll_family = AF_PACKET,
                               .sll_protocol = htons(ETH_P_ALL),
                               .sll_ifindex = (int)if_nametoindex("port1")};
    int tap = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(tap, (struct sockaddr *)&port, sizeof port), 0);
    /* Both ranks are on node 1, so all that crosses its link is for the coordinator. */
    struct job *job = cluster_job(0, "11", NULL);
    const char *secrets[] = {TEXT("%.12s", job->id + strlen("syncbn-")), "secret.layer", "node-1"};
    job_start(job, only_watch);
    assert_true(job_finish(job));
    static char packet[1 << 16];
    size_t total = 0;
    for (ssize_t length; (length = recv(tap, packet, sizeof packet, 0)) > 0; total += length)
        for (int i = 0; i < COUNT_OF(secrets); i++)
            assert_null(memmem(packet, length, secrets[i], strlen(secrets[i])));
    assert_true(total > 2000);
    close(tap);
}

struct mock_peer {
    int link;
    uint8_t key[CLUSTER_KEY_SIZE];
    struct secure_stream stream;
};

static void mock_send(struct mock_peer *mock, const uint8_t *frame, size_t size)
{
    uint8_t sealed[4096];
    stream_seal(&mock->stream, frame, (uint32_t)size, sealed);
    EXPECT(send(mock->link, sealed, size + STREAM_OVERHEAD, MSG_NOSIGNAL) > 0);
}

/* It has the key, and speaks the given versions. */
static void mock_greet(struct mock_peer *mock, int link, bool dialled, uint32_t oldest,
                       uint32_t newest)
{
    uint8_t bytes[HELLO_MAX];
    struct span preamble = {bytes, STREAM_PREAMBLE_SIZE}, unused;
    mock->link = link;
    EXPECT(!key_file_read(cluster_key_file(), mock->key, &(struct sbn_error){0}));
    stream_open(&mock->stream, mock->key, dialled);
    EXPECT(send(link, mock->stream.preamble, preamble.size, 0) == preamble.size &&
           recv(link, bytes, preamble.size, MSG_WAITALL) == preamble.size &&
           stream_read(&mock->stream, &preamble, 0, &unused) == STREAM_KEYED);
    struct wire wire = wire_for_writing(bytes, sizeof bytes);
    wire_hello(&wire, &(struct hello){oldest, newest, "9.0\n", "future\033", 7461, 1, 0, ""});
    wire_field(&wire, &(uint64_t){0});
    mock_send(mock, bytes, wire.at);
}

static void meet_a_later_release(struct rank *self)
{
    EXPECT_ERROR(rank_join(self), SYNCBN_ERR_VERSION, "future\\x1b", "syncbnd 9.0\\x0a",
                 "versions 8 to 9", TEXT("node-0 runs %s", SYNCBN_VERSION), "upgrade the older");
}

static void a_daemon_with_no_version_in_common_is_named(void **state)
{
    START_CLUSTER(1);
    struct sockaddr_in address = address_of("10.77.0.254", CLUSTER_PORT);
    int listener = open_socket();
    assert_true(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
                listen(listener, 1) == 0);
    struct job *job = cluster_job(0, "0", NULL);
    EXPECT_OK(syncbn_new_id_at(job->id, "10.77.0.254:7461"));
    job_start_unjoined(job, 0, meet_a_later_release);
    struct mock_peer mock;
    mock_greet(&mock, accept(listener, NULL, NULL), false, 8, 9);
    assert_true(job_finish(job));
    expect_hang_up(mock.link);
    stream_close(&mock.stream);
    close(listener);
}

static size_t encode(const struct cluster_message *message, uint8_t *bytes)
{
    struct span encoded = cluster_message_encode(message);
    memcpy(bytes, encoded.bytes, encoded.size);
    return encoded.size;
}

static void a_later_release_may_say_more_but_nonsense_ends_its_link(void **state)
{
    static uint8_t bytes[CLUSTER_MESSAGE_MAX];
    START_CLUSTER(2);
    struct mock_peer mock;
    char id[SYNCBN_ID_MAX];
    EXPECT_OK(syncbn_new_id_at(id, nodes[0].address));
    mock_greet(&mock, dial("10.77.0.1", CLUSTER_PORT), true, CLUSTER_PROTOCOL_NEWEST, 9);
    size_t size = encode(&(struct cluster_message){.type = CLUSTER_RUN, .id = id}, bytes);
    bytes[0] = 200;
    mock_send(&mock, bytes, size + 30);
    struct cluster_message message = {.type = CLUSTER_REGISTER, .id = id};
    message.registration = (struct registration){.size = 5, .timeout_ns = 3600 * SBN_SECOND};
    size = encode(&message, bytes);
    mock_send(&mock, bytes, size + 30);
    EVENTUALLY(json_number(daemon_status_of(&nodes[0].daemon), "cluster/coordinates/0/size") == 5);
    mock_send(&mock, bytes, size - 1);
    expect_hang_up(mock.link);
    stream_close(&mock.stream);
    EVENTUALLY(!json_at(daemon_status_of(&nodes[0].daemon), "cluster/coordinates/0"));
    expect_working_cluster();
}

int main(void)
{
    EXPECT(sodium_init() >= 0);
    cluster_prepare(3);
    const struct CMUnitTest tests[] = {
        CLUSTER_TEST(without_a_cluster_there_is_no_port),
        CLUSTER_TEST(the_ucx_port_admits_no_stranger_and_closes_once_connected),
        CLUSTER_TEST(strangers_at_the_daemons_port_get_nothing_and_stall_nobody),
        CLUSTER_TEST(control_traffic_shows_neither_the_id_nor_names),
        CLUSTER_TEST(a_daemon_with_no_version_in_common_is_named),
        CLUSTER_TEST(a_later_release_may_say_more_but_nonsense_ends_its_link),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
