/* Joining and leaving.
 *
 * A rank connects, offers its segment and waits for the whole group. From then on the socket is
 * silent unless the group fails or the daemon goes, which the watcher thread waits for. */
#include "client/environment.h"
#include "client/forks.h"
#include "client/gpu.h"
#include "proto/atomic.h"
#include "proto/id.h"
#include "proto/segment_file.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

syncbn_status syncbn_new_id(char id[SYNCBN_ID_MAX])
{
    if (!id)
        return sbn_public(client_fail(SBN_ERR_ARGUMENT, "the place for the id is NULL"));
    return sbn_public(sbn_id_create(id, sbn_thread_error()));
}

static void *watch_daemon(void *argument)
{
    syncbn_group *group = argument;
    struct sbn_message message;
    struct sbn_error why;
    sbn_endpoint_await(&group->daemon, SBN_MESSAGE_FAILURE, SBN_NEVER, &message, &why);
    if (!sbn_load(&group->leaving))
        sbn_group_abandon(group, &why);
    return NULL;
}

static sbn_status start_watcher(syncbn_group *group)
{
    /* Signals are for the application's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(&group->watcher, NULL, watch_daemon, group);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result != 0) {
        errno = result;
        return client_fail(SBN_ERR_SYSTEM, "cannot start the thread that watches the daemon: %m");
    }
    pthread_setname_np(group->watcher, "syncbn-watch");
    return SBN_OK;
}

static sbn_status offer_segment(syncbn_group *group, const struct sbn_join *join)
{
    /* A pidfd shows this process's death even if a child, made without fork's handlers, holds the
     * socket. Some sandboxes have none, and then the socket must do. */
    int self = (int)syscall(SYS_pidfd_open, getpid(), 0);
    int descriptors[] = {group->segment_file, self};
    sbn_status status = sbn_endpoint_send(&group->daemon, SBN_MESSAGE_JOIN, join, descriptors,
                                          self >= 0 ? 2 : 1, sbn_thread_error());
    if (self >= 0)
        close(self);
    return status;
}

static sbn_status enter(syncbn_group *group, const struct sbn_join *join, const char *socket)
{
    struct sbn_error *error = sbn_thread_error();
    uint64_t deadline = sbn_now() + group->timeout_ns + SBN_GRACE;
    struct sbn_message joined;
    if (sbn_segment_create(group->timeout_ns, &group->segment_file, &group->segment, error) ||
        sbn_endpoint_connect(&group->daemon, sbn_socket_path(socket), deadline, error) ||
        offer_segment(group, join) ||
        sbn_endpoint_await(&group->daemon, SBN_MESSAGE_JOINED, deadline, &joined, error))
        return error->status;
    group->doorbell = joined.descriptors[0];
    return start_watcher(group);
}

static void free_group(syncbn_group *group)
{
    sbn_unguard_group(group);
    if (group->segment && !group->inherited)
        sbn_segment_unmap(group->segment);
    free(group);
}

static sbn_status join_group(syncbn_group **result, const char *id, int rank, int size,
                             const syncbn_options *options)
{
    struct sbn_join join = {.rank = rank, .size = size};
    snprintf(join.id, sizeof join.id, "%s", id ? id : "");
    if (sbn_choose_timeout(options->timeout, &join.timeout_ns) ||
        sbn_join_check(&join, sbn_thread_error()))
        return sbn_thread_error()->status;

    syncbn_group *group = malloc(sizeof *group);
    if (!group)
        return client_fail(SBN_ERR_SYSTEM, "out of memory for a group");
    *group = (syncbn_group){.rank = rank,
                            .size = size,
                            .timeout_ns = join.timeout_ns,
                            .daemon.socket = -1,
                            .segment_file = -1,
                            .doorbell = -1};
    sbn_guard_group(group);
    sbn_status status = enter(group, &join, options->socket);
    if (status)
        free_group(group);
    else
        *result = group;
    return status;
}

static sbn_status clear_result(syncbn_group **group)
{
    if (!group)
        return client_fail(SBN_ERR_ARGUMENT, "the place for the group is NULL");
    *group = NULL;
    return SBN_OK;
}

syncbn_status syncbn_join(syncbn_group **group, const char *id, int rank, int size,
                          const syncbn_options *options)
{
    static const syncbn_options defaults;
    sbn_status status = clear_result(group);
    return sbn_public(status ? status
                             : join_group(group, id, rank, size, options ? options : &defaults));
}

syncbn_status syncbn_join_env(syncbn_group **group)
{
    const char *id = NULL;
    int rank = 0, size = 0;
    sbn_status status = clear_result(group);
    if (!status)
        status = sbn_launch_settings(&id, &rank, &size);
    return status ? sbn_public(status) : syncbn_join(group, id, rank, size, NULL);
}

int syncbn_rank(const syncbn_group *group)
{
    return group ? group->rank : -1;
}

int syncbn_size(const syncbn_group *group)
{
    return group ? group->size : -1;
}

/* Waits briefly for the daemon to hang up. By then the rank is free again,
 * so that the same id can be joined anew at once. */
static void say_goodbye(syncbn_group *group)
{
    sbn_store(&group->leaving, true);
    sbn_message_send(group->daemon.socket, SBN_MESSAGE_LEAVE, NULL, NULL, 0);
    struct pollfd hangup = {.fd = group->daemon.socket};
    TEMP_FAILURE_RETRY(poll(&hangup, 1, SBN_GRACE / SBN_MILLISECOND));
    shutdown(group->daemon.socket, SHUT_RDWR);
    pthread_join(group->watcher, NULL);
}

void syncbn_leave(syncbn_group *group)
{
    if (!group)
        return;
    if (!group->inherited) {
        /* Callers leave on their way to reporting a failure. */
        struct sbn_error kept = *sbn_thread_error();
        sbn_gpu_release(group);
        say_goodbye(group);
        *sbn_thread_error() = kept;
    }
    free_group(group);
}
