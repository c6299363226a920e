#include "client/session.h"

#include "client/failure.h"
#include "client/gpu_claim.h"
#include "client/location.h"
#include "proto/mailbox.h"
#include "proto/util/atomic.h"
#include "proto/util/linux.h"
#include "proto/util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RETRY_AFTER (20 * SBN_MILLISECOND)
#define LEAVE_TIMEOUT (5 * SBN_SECOND)

/* A daemon answers a join at once. systemd keeps the socket open even for one that cannot start. */
#define FIRST_ANSWER_TIMEOUT (30 * SBN_SECOND)

/* Other threads may be using the number, and a fork handler must find it. */
static void replace_descriptor(int *place, int replacement)
{
    if (*place < 0) {
        *place = replacement;
        return;
    }
    dup3(replacement, *place, O_CLOEXEC);
    close(replacement);
}

static sbn_status offer_segment(const syncbn_group *group, const struct sbn_endpoint *daemon,
                                struct sbn_error *error)
{
    /* A pidfd shows this process's death even if a child, made without fork's handlers, holds the
     * socket. Some sandboxes have none, and then the socket must do. */
    int self = (int)syscall(SYS_pidfd_open, getpid(), 0);
    int descriptors[] = {group->segment_file, self};
    sbn_status status = sbn_endpoint_send(daemon, SBN_MESSAGE_JOIN, &group->join, descriptors,
                                          self >= 0 ? 2 : 1, error);
    if (self >= 0)
        close(self);
    return status;
}

/* Nobody can need the segment of a rank that has failed, or that is alone. */
static bool may_be_needed(const syncbn_group *group)
{
    return !sbn_is_broken(group->segment) && group->join.size > 1;
}

static void ask_to_leave(const syncbn_group *group)
{
    uint64_t last_reply =
        may_be_needed(group) ? sbn_load_seq_cst(&group->segment->worker.replied) : 0;
    sbn_message_send(group->daemon.socket, SBN_MESSAGE_LEAVE, &last_reply, NULL, 0);
}

static bool is_done(const syncbn_group *group)
{
    return sbn_load_seq_cst(&group->session.must_stop) ||
           (sbn_load_seq_cst(&group->session.leaving) && !may_be_needed(group));
}

enum outcome { GOES_ON, JOINED, ENDED, FAILED };

/* Its keeper would have started another by now. It ends with the container of its first rank. */
static enum outcome lose_private_daemon(const syncbn_group *group, struct sbn_error *error)
{
    const uint16_t *nodes = group->segment->node_of_rank;
    int first = 0;
    while (nodes[first] != nodes[group->join.rank])
        first++;
    sbn_error_set(error, SBN_ERR_DAEMON, "the private daemon at %s has ended for good",
                  SBN_PRINTABLE(group->daemon.address.sun_path));
    if (first != group->join.rank) {
        error->status = SBN_ERR_PEER;
        sbn_error_append(error, "; rank %d, the first on this node, has probably taken it along",
                         first);
    }
    return ENDED;
}

static enum outcome find_next_daemon(syncbn_group *group, struct sbn_error *error)
{
    const char *path = group->daemon.address.sun_path;
    uint64_t running_ns = group->session.stopwatch.running_ns;
    struct sbn_endpoint next;
    if (is_done(group))
        return FAILED;
    sbn_status status = sbn_endpoint_connect(&next, path, sbn_now(), error);
    if (!status && !offer_segment(group, &next, error)) {
        replace_descriptor(&group->daemon.socket, next.socket);
        group->session.is_connected = true;
        /* What the leaving thread did until now, it did to the old socket. */
        if (sbn_load_seq_cst(&group->session.leaving))
            ask_to_leave(group);
        return is_done(group) ? FAILED : GOES_ON;
    }
    sbn_endpoint_close(&next);
    if (status != SBN_ERR_DAEMON || strncmp(path, "@syncbn-", strlen("@syncbn-")) != 0)
        group->session.accepted_at = running_ns;
    if (running_ns >= group->session.accepted_at + SBN_RETURN_TIMEOUT)
        return lose_private_daemon(group, error);
    sbn_sleep(RETRY_AFTER);
    return GOES_ON;
}

static enum outcome take_message(syncbn_group *group, struct sbn_message *message,
                                 struct sbn_error *error)
{
    struct sbn_error *notice = &group->session.notice;
    switch (message->type) {
    case SBN_MESSAGE_JOINED:
        notice->status = SBN_OK;
        replace_descriptor(&group->doorbell, message->descriptors[0]);
        /* The rank may have rung the old one. */
        eventfd_write(group->doorbell, 1);
        return JOINED;
    case SBN_MESSAGE_NOTICE:
        notice->status = SBN_OK;
        if (message->body.failure.status)
            sbn_error_import(notice, &message->body.failure);
        return GOES_ON;
    case SBN_MESSAGE_GET_GPU:
        sbn_claim_gpu(&group->join.gpu);
        return offer_segment(group, &group->daemon, error) ? FAILED : GOES_ON;
    case SBN_MESSAGE_GET_LOCATION:
        sbn_location_send(group);
        return GOES_ON;
    case SBN_MESSAGE_RELEASED:
        /* A rank that is leaving takes no notice of a failure. */
        sbn_error_set(error, SBN_ERR_PROTOCOL, "the daemon released a rank that had not left");
        return FAILED;
    case SBN_MESSAGE_ENDED:
        sbn_endpoint_relay(&group->daemon, &message->body.failure, error);
        return ENDED;
    default:
        sbn_endpoint_expect(&group->daemon, SBN_MESSAGE_JOINED, message, error);
        return FAILED;
    }
}

static enum outcome await_message(syncbn_group *group, struct sbn_error *error)
{
    struct sbn_stopwatch *stopwatch = &group->session.stopwatch;
    struct sbn_message message;
    uint64_t until = stopwatch->read_at + sbn_stopwatch_pause(stopwatch);
    enum sbn_receipt receipt = sbn_endpoint_next(
        &group->daemon, group->join.has_joined ? until : sbn_group_next_check(group, until),
        &message, error);
    if (receipt == SBN_NOTHING_YET)
        return GOES_ON;
    group->session.has_answered = true;
    stopwatch->is_acknowledged =
        receipt == SBN_RECEIVED && stopwatch->wait.waited_ns >= stopwatch->timeout_ns;
    if (receipt != SBN_HUNG_UP)
        return receipt == SBN_RECEIVED ? take_message(group, &message, error) : FAILED;
    group->session.notice = *error;
    group->session.is_connected = false;
    group->session.accepted_at = stopwatch->running_ns;
    return GOES_ON;
}

static uint64_t find_wait(const syncbn_group *group)
{
    const struct sbn_segment *segment = group->segment;
    uint64_t posted = sbn_load_seq_cst(&segment->rank.posted);
    if (!group->join.has_joined)
        return 0;
    return posted > sbn_load_seq_cst(&segment->worker.replied) && !sbn_is_broken(segment) &&
                   !sbn_load_seq_cst(&group->session.leaving)
               ? posted
               : SBN_NO_WAIT;
}

static sbn_status keep_time(syncbn_group *group, struct sbn_error *error)
{
    struct sbn_stopwatch *stopwatch = &group->session.stopwatch;
    if (sbn_stopwatch_read(stopwatch, find_wait(group), sbn_now()))
        sbn_message_send(group->daemon.socket, SBN_MESSAGE_WAITING, &stopwatch->wait, NULL, 0);
    if (!sbn_stopwatch_is_over(stopwatch) &&
        (group->session.has_answered || stopwatch->running_ns < FIRST_ANSWER_TIMEOUT))
        return SBN_OK;
    uint64_t waited = MIN(stopwatch->wait.waited_ns, stopwatch->timeout_ns);
    if (group->session.notice.status)
        sbn_set_timeout(error, waited, "%s", group->session.notice.text);
    else
        sbn_set_timeout(error, waited,
                        "the daemon at %s did not answer; see whether syncbnd is stopped",
                        SBN_PRINTABLE(group->daemon.address.sun_path));
    return SBN_ERR_TIMEOUT;
}

/* For anything but JOINED, `error` says what happened. */
static enum outcome await_outcome(syncbn_group *group, struct sbn_error *error)
{
    enum outcome outcome = GOES_ON;
    while (outcome == GOES_ON) {
        /* Only a join waits on a thread of the caller's. */
        if (keep_time(group, error) ||
            (!group->join.has_joined && sbn_group_check_interrupt(group, error)))
            return FAILED;
        outcome = (group->session.is_connected ? await_message : find_next_daemon)(group, error);
    }
    return outcome;
}

/* A rank that holds its last reply has succeeded, so only a post may fail it. A GPU's post can be
 * seen only by looking. */
static void await_a_post(const syncbn_group *group)
{
    const struct sbn_segment *segment = group->segment;
    while (!sbn_load_seq_cst(&group->session.leaving) &&
           sbn_load_seq_cst(&segment->rank.posted) == sbn_load_seq_cst(&segment->worker.replied))
        sbn_sleep(RETRY_AFTER);
}

static void *watch_daemon(void *argument)
{
    syncbn_group *group = argument;
    struct sbn_error why;
    enum outcome outcome;
    do
        outcome = await_outcome(group, &why);
    while (outcome == JOINED);
    if (outcome == ENDED)
        await_a_post(group);
    if (!sbn_load_seq_cst(&group->session.leaving))
        sbn_group_abandon(group, &why);
    return NULL;
}

static sbn_status start_watcher(syncbn_group *group)
{
    /* Signals are for the application's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(&group->session.watcher, NULL, watch_daemon, group);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result != 0) {
        errno = result;
        return client_fail(SBN_ERR_SYSTEM,
                           "cannot start the thread that watches the daemon (%m); see the limits "
                           "on processes and memory (ulimit -u, -s and -v)");
    }
    pthread_setname_np(group->session.watcher, "syncbn-watch");
    return SBN_OK;
}

/* The application may change its directory before the path is needed again. */
static void make_path_absolute(struct sockaddr_un *address)
{
    char *directory = strchr("/@", address->sun_path[0]) ? NULL : getcwd(NULL, 0);
    char path[sizeof address->sun_path];
    if (directory &&
        snprintf(path, sizeof path, "%s/%s", directory, address->sun_path) < (int)sizeof path)
        snprintf(address->sun_path, sizeof address->sun_path, "%s", path);
    free(directory);
}

sbn_status sbn_session_begin(syncbn_group *group, const char *socket)
{
    uint64_t timeout = group->join.timeout_ns;
    struct sbn_error error;
    group->session.stopwatch = (struct sbn_stopwatch){timeout, .read_at = sbn_now()};
    group->session.is_connected = true;
    if (sbn_endpoint_connect(&group->daemon, socket, sbn_now() + timeout + SBN_RANK_GRACE,
                             &error) ||
        offer_segment(group, &group->daemon, &error) || await_outcome(group, &error) != JOINED)
        return sbn_error_import(sbn_thread_error(), &error);
    group->join.has_joined = true;
    make_path_absolute(&group->daemon.address);
    return start_watcher(group);
}

/* Returns whether the thread has ended. */
static bool join_watcher(syncbn_group *group, uint64_t timeout)
{
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += (time_t)(timeout / SBN_SECOND);
    return pthread_timedjoin_np(group->session.watcher, NULL, &limit) == 0;
}

/* If a daemon is lost now, a rank that lacks this one's last reply needs this segment to get it. So
 * the watcher stays on until the daemon says that all have it. */
void sbn_session_end(syncbn_group *group)
{
    if (group->session.leaving)
        return;
    sbn_store_seq_cst(&group->session.leaving, true);
    ask_to_leave(group);
    if (!join_watcher(group, is_done(group) ? SBN_RANK_GRACE : LEAVE_TIMEOUT)) {
        sbn_store_seq_cst(&group->session.must_stop, true);
        shutdown(group->daemon.socket, SHUT_RDWR);
        pthread_join(group->session.watcher, NULL);
    }
    sbn_location_end(group);
}
