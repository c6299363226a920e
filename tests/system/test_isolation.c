/* A client that misbehaves, or takes too much, harms only itself. */
#include "tests/support/daemon.h"
#include "tests/support/process.h"
#include "tests/support/random.h"
#include "tests/support/raw_client.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum milestone { READY, RELEASED };
enum { TEST_UID = 60100 };

static void restart_with(const char *config)
{
    daemon_stop(SIGTERM);
    daemon_configure(&test_daemon, config);
    daemon_restart();
}

static syncbn_status join_alone(syncbn_group **group)
{
    char id[SYNCBN_ID_MAX];
    EXPECT_OK(syncbn_new_id_at(id, NULL));
    return syncbn_join(group, id, 0, 1, NULL);
}

static void expect_service(void)
{
    static const struct workload workload = {.steps = 10};
    struct job *job = job_create(2, &workload);
    job_start(job, workload_run);
    workload_finish(job);
}

static void exchange_as_another_user(struct rank *self)
{
    become_user(TEST_UID);
    EXPECT_OK(rank_join(self));
    EXPECT_OK(simple_reduce(self->group, "bn"));
}

static void expect_limit(const char *setting, int allowed)
{
    syncbn_group *groups[4];
    restart_with(TEXT("[limits]\n%s\n", setting));
    for (int i = 0; i < allowed; i++)
        EXPECT_OK(join_alone(&groups[i]));
    EXPECT_ERROR(join_alone(&groups[allowed]), SYNCBN_ERR_LIMIT, TEXT("uid %u", getuid()),
                 TEXT("(%.*s in [limits])", (int)strcspn(setting, " "), setting));
    const struct outcome *health = SYNCBNCTL("health");
    EXPECT_TEXT(health->output, "ok: the daemon answers, but no exchange was tried", "[limits]");
    EXPECT(health->status == 0);
    EXPECT((int)json_array_size(json_at(daemon_status(), "groups")) == allowed);
    if (geteuid() == 0) {
        struct job *job = job_create(2, NULL);
        for (int rank = 0; rank < 2; rank++)
            job_start_unjoined(job, rank, exchange_as_another_user);
        EXPECT(job_finish(job));
    }
    /* Groups at the limit come back after a restart, and leaving makes room. */
    daemon_stop(SIGKILL);
    daemon_restart();
    for (int i = 0; i < allowed; i++)
        EXPECT_OK(simple_reduce(groups[i], "bn"));
    syncbn_leave(groups[0]);
    EVENTUALLY(join_alone(&groups[0]) == SYNCBN_OK);
    for (int i = 0; i < allowed; i++)
        syncbn_leave(groups[i]);
}

static void each_limit_refuses_its_user_by_name(void **state)
{
    expect_limit("connections_per_user = 3", 3);
    expect_limit("groups_per_user = 2", 2);
    expect_limit("memory_per_user = 60M", 2);
    /* That others are still served was not seen. */
    if (geteuid() != 0)
        SKIP("it needs root");
}

static void a_client_that_says_nothing_is_dropped(void **state)
{
    struct raw_client idler;
    struct sbn_message message;
    raw_connect(&idler);
    expect_service();
    assert_int_equal(raw_await(&idler, SBN_MESSAGE_JOINED, &message), SBN_ERR_TIMEOUT);
    assert_contains(idler.error.text, "no request within 10 s");
    raw_close(&idler);
}

static void flood(struct rank *self)
{
    struct raw_client client;
    raw_connect(&client);
    if (self->rank == 0)
        EXPECT(!raw_join(&client, self->job->id, 0, 1));
    for (int turn = 0; !self->job->milestones[RELEASED]; turn++) {
        if (self->rank == 0) {
            eventfd_write(client.doorbell, turn % 2 ? 1 : UINT64_MAX - 1);
        } else if (self->rank == 1) {
            /* Each gets an answer, which it never reads. */
            sbn_message_send(client.daemon.socket, SBN_MESSAGE_LEAVE, &(uint64_t){0}, NULL, 0);
        } else {
            raw_close(&client);
            raw_connect(&client);
            if (turn % 2)
                sbn_message_send(client.daemon.socket, SBN_MESSAGE_STATUS, NULL, NULL, 0);
            else
                send(client.daemon.socket, &turn, sizeof turn, MSG_NOSIGNAL);
        }
        if (turn == 1000)
            job_reach(self->job, READY);
    }
    raw_close(&client);
}

static void floods_stall_nobody_and_do_not_fill_the_log(void **state)
{
    struct job *job = job_create(3, NULL);
    for (int rank = 0; rank < 3; rank++)
        job_start_unjoined(job, rank, flood);
    job_await(job, READY, 3);
    expect_service();
    job_reach(job, RELEASED);
    assert_true(job_finish(job));
    assert_true(strlen(daemon_log()) < 20000);
}

/* Its last close waits for an hour, for a receiver that never reads. */
static int make_lingering_socket(int listener)
{
    static const char bytes[1 << 16];
    struct sockaddr_in address;
    int sender = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    EXPECT(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0 &&
           connect(sender, (struct sockaddr *)&address, sizeof address) == 0);
    while (send(sender, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
        continue;
    EXPECT(setsockopt(sender, SOL_SOCKET, SO_LINGER, &(struct linger){1, 3600},
                      sizeof(struct linger)) == 0);
    return sender;
}

static void send_as_third_descriptor(const struct raw_client *client, int descriptor)
{
    int descriptors[] = {client->segment_file, client->segment_file, descriptor};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof descriptors)];
    } control = {.header = {CMSG_LEN(sizeof descriptors), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(control.bytes + CMSG_LEN(0), descriptors, sizeof descriptors);
    struct msghdr packet = {.msg_iov = &(struct iovec){"x", 1},
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    EXPECT(sendmsg(client->daemon.socket, &packet, 0) == 1);
}

static void a_descriptor_that_will_not_close_stalls_nobody(void **state)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(bind(listener, (struct sockaddr *)&loopback, sizeof loopback) == 0 &&
                listen(listener, 8) == 0);
    /* As the segment, as one too many, and in a message that is never read. */
    struct raw_client clients[3];
    freeze(test_daemon.pid);
    for (int way = 0; way < 3; way++) {
        int sticky = make_lingering_socket(listener);
        raw_connect(&clients[way]);
        if (way == 0)
            sbn_message_send(clients[way].daemon.socket, SBN_MESSAGE_JOIN,
                             &(struct sbn_join){.size = 0}, &sticky, 1);
        if (way == 2)
            send(clients[way].daemon.socket, "x", 1, 0);
        if (way > 0)
            send_as_third_descriptor(&clients[way], sticky);
        close(sticky);
    }
    kill(test_daemon.pid, SIGCONT);
    assert_int_equal(SYNCBNCTL("health", "--timeout", "60")->status, 0);
    for (int way = 0; way < 3; way++)
        raw_close(&clients[way]);
    close(listener);
    expect_service();
}

static void scribble_or_suffer(struct rank *self)
{
    if (self->rank == 0) {
        self->job->timeout = 0.5;
        for (syncbn_status status = rank_join(self); status == SYNCBN_OK;)
            status = syncbn_sum(self->group, "", &(syncbn_sums){.channels = 1},
                                &(syncbn_totals){.sum = &(double){0}});
        job_reach(self->job, READY);
        return;
    }
    struct raw_client client;
    struct random random = random_from(*(const uint32_t *)self->job->argument);
    raw_connect(&client);
    EXPECT(!raw_join(&client, self->job->id, 1, 2));
    /* Mostly where the counters and headers are. */
    uint8_t *places[] = {(uint8_t *)client.segment, (uint8_t *)client.segment->requests,
                         (uint8_t *)&client.segment->abandonment, client.segment->topology};
    while (!self->job->milestones[READY]) {
        raw_post(&client, &(struct sbn_header){.operation = SBN_OP_SUMS, .channels = 1});
        sleep_seconds(0.0002);
        for (int i = 0; i < 8; i++)
            places[random_below(&random, 4)][random_below(&random, 600)] =
                (uint8_t)random_below(&random, 256);
    }
    raw_close(&client);
}

static void a_rank_that_scribbles_over_its_segment_harms_only_its_group(void **state)
{
    static const struct workload workload = {.steps = 200, .delay_seed = 1};
    struct job *bystander = job_create(2, &workload);
    job_start(bystander, workload_run);
    for (uint32_t seed = 0; seed < 30; seed++) {
        struct job *job = job_create(2, &seed);
        for (int rank = 0; rank < 2; rank++)
            job_start_unjoined(job, rank, scribble_or_suffer);
        assert_true(job_finish(job));
    }
    workload_finish(bystander);
    assert_null(strstr(daemon_log(), "new worker"));
    for (const char *at = daemon_log(); *at; at++)
        assert_true(*at == '\n' || (unsigned char)*at >= ' ');
}

static void a_worker_inherits_neither_files_nor_secrets(void **state)
{
    if (geteuid() != 0)
        SKIP("it needs root");
    int inherited = fcntl(test_daemon.log, F_DUPFD, 100);
    setenv("SOME_TOKEN", "secret", 1);
    restart_with("");
    close(inherited);
    syncbn_group *group;
    EXPECT_OK(join_alone(&group));
    const char *worker = TEXT("/proc/%ld", json_number(daemon_group(), "worker_pid"));
    assert_int_equal(access(TEXT("/proc/%d/fd/%d", test_daemon.pid, inherited), F_OK), 0);
    assert_int_equal(access(TEXT("%s/fd/%d", worker, inherited), F_OK), -1);
    assert_int_equal(RUN("grep", "-q", "SOME_TOKEN", TEXT("%s/environ", worker))->status, 1);
    syncbn_leave(group);
}

static void running_out_of_memory_is_a_refusal_that_passes(void **state)
{
#ifdef __SANITIZE_ADDRESS__
    SKIP("it cannot run under AddressSanitizer"); /* The sanitizer itself dies of it. */
#endif
    syncbn_group *running, *group;
    struct rlimit before, tight;
    EXPECT_OK(join_alone(&running));
    assert_int_equal(prlimit(test_daemon.pid, RLIMIT_AS, NULL, &before), 0);
    tight =
        (struct rlimit){proc_number(test_daemon.pid, "status", "VmSize:") * 1024, before.rlim_max};
    assert_int_equal(prlimit(test_daemon.pid, RLIMIT_AS, &tight, NULL), 0);
    assert_int_not_equal(join_alone(&group), SYNCBN_OK);
    assert_contains(syncbn_last_error(), "memory");
    EXPECT_OK(simple_reduce(running, "bn"));
    assert_int_equal(prlimit(test_daemon.pid, RLIMIT_AS, &before, NULL), 0);
    syncbn_leave(running);
    expect_service();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(each_limit_refuses_its_user_by_name),
        DAEMON_TEST(a_client_that_says_nothing_is_dropped),
        DAEMON_TEST(floods_stall_nobody_and_do_not_fill_the_log),
        DAEMON_TEST(a_descriptor_that_will_not_close_stalls_nobody),
        DAEMON_TEST(a_rank_that_scribbles_over_its_segment_harms_only_its_group),
        DAEMON_TEST(a_worker_inherits_neither_files_nor_secrets),
        DAEMON_TEST(running_out_of_memory_is_a_refusal_that_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
