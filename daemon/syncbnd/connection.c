#include "daemon/syncbnd/connection.h"

#include "daemon/syncbnd/discard.h"
#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/quota.h"
#include "daemon/syncbnd/report.h"
#include "proto/clock.h"
#include "proto/endpoint.h"
#include "proto/segment_file.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utlist.h>

enum { FIRST_MESSAGE_SECONDS = 10, GPU_ANSWER_SECONDS = 120 };

static void on_handle_closed(uv_handle_t *handle)
{
    struct connection *connection = handle->data;
    if (--connection->open_handles == 0)
        free(connection);
}

void connection_close(struct connection *connection)
{
    if (connection->member)
        member_depart(connection->member);
    DL_DELETE(connection->server->connections, connection);
    uv_close((uv_handle_t *)&connection->deadline, on_handle_closed);
    uv_close((uv_handle_t *)&connection->socket_watch, on_handle_closed);
    haste_begin();
    close(connection->socket);
    haste_end();
    if (connection->process >= 0) {
        uv_close((uv_handle_t *)&connection->process_watch, on_handle_closed);
        close(connection->process);
    }
}

void connection_send(struct connection *connection, enum sbn_message_type type, const void *body)
{
    /* Notices must not fill the socket of a rank that is stopped, and crowd out what matters. */
    if (type == SBN_MESSAGE_NOTICE &&
        poll(&(struct pollfd){connection->socket, POLLOUT, 0}, 1, 0) < 1)
        return;
    sbn_message_send(connection->socket, type, body, NULL, 0);
}

void connection_admit(struct connection *connection, int doorbell)
{
    if (sbn_message_send(connection->socket, SBN_MESSAGE_JOINED, NULL, &doorbell, 1))
        return;
    struct sbn_error failure;
    sbn_error_set(&failure, SBN_ERR_SYSTEM, "the daemon cannot pass on the worker's doorbell: %m");
    connection_send(connection, SBN_MESSAGE_FAILURE, &failure);
}

void connection_refuse(struct connection *connection, const struct sbn_error *why)
{
    const struct member *member = connection->member;
    connection->server->totals.refusals[why->status] +=
        !member || !sbn_id_is_probe(member->group->id);
    if (log_allows(&connection->server->refusals))
        log_warning("refused pid %d of uid %u: %s", connection->pid, connection->uid, why->text);
    connection_send(connection, SBN_MESSAGE_FAILURE, why);
    connection_close(connection);
}

static void on_deadline(uv_timer_t *timer)
{
    struct connection *connection = timer->data;
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_TIMEOUT, "the daemon got no request within %d s",
                  connection->was_asked ? GPU_ANSWER_SECONDS : FIRST_MESSAGE_SECONDS);
    connection_refuse(connection, &why);
}

static enum sbn_receipt receive(const struct connection *connection, struct sbn_message *message,
                                struct sbn_error *error)
{
    haste_begin();
    enum sbn_receipt receipt = sbn_message_receive(connection->socket, message, error);
    haste_end();
    return receipt;
}

static void discard_descriptors(const struct connection *connection, struct sbn_message *message)
{
    if (message->is_harmless)
        sbn_message_close_descriptors(message);
    for (int i = 0; i < SBN_MAX_DESCRIPTORS; i++)
        if (message->descriptors[i] >= 0)
            discard(message->descriptors[i], connection->uid);
}

static void on_process_exit(uv_poll_t *watch, int status, int events)
{
    /* It may have said goodbye first. */
    struct connection *connection = watch->data;
    struct sbn_message message;
    struct sbn_error ignored;
    if (receive(connection, &message, &ignored) == SBN_RECEIVED &&
        message.type == SBN_MESSAGE_LEAVE && connection->member)
        member_leave(connection->member, 0);
    discard_descriptors(connection, &message);
    connection_close(connection);
}

static sbn_status check_process(int process, struct sbn_error *error)
{
    /* Signal 0 does nothing, and only a pidfd gets as far as a verdict on it. */
    bool is_pidfd = syscall(SYS_pidfd_send_signal, process, 0, NULL, 0) == 0 || errno != EBADF;
    return is_pidfd
               ? SBN_OK
               : sbn_fail(error, SBN_ERR_PROTOCOL, "the join's second descriptor is not a pidfd");
}

/* Takes the descriptor if it succeeds. */
static sbn_status watch_process(struct connection *connection, int *process,
                                struct sbn_error *error)
{
    int result = uv_poll_init(connection->server->loop, &connection->process_watch, *process);
    if (result != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon cannot watch the process: %s",
                        uv_strerror(result));
    connection->process = *process;
    *process = -1;
    connection->process_watch.data = connection;
    connection->open_handles++;
    uv_poll_start(&connection->process_watch, UV_READABLE, on_process_exit);
    return SBN_OK;
}

static sbn_status join(struct connection *connection, struct sbn_message *message,
                       struct sbn_error *error)
{
    struct server *server = connection->server;
    struct sbn_join *request = &message->body.join;
    request->id[sizeof request->id - 1] = '\0';
    request->gpu.problem[sizeof request->gpu.problem - 1] = '\0';
    if (sbn_join_check(request, error) || sbn_segment_check(message->descriptors[0], error) ||
        (message->descriptors[1] >= 0 && check_process(message->descriptors[1], error)))
        return error->status;
    message->is_harmless = true;
    const char *coordinator = sbn_id_coordinator(request->id);
    if (*coordinator && !server->config.clustered)
        return sbn_fail(error, SBN_ERR_NETWORK,
                        "the group's id names a coordinator at %s, but the daemon on %s is in no "
                        "cluster; give it a configuration file with a [cluster] section",
                        coordinator, server->host);
    if (*coordinator && server->config.cluster.transport == TRANSPORT_NCCL && !request->gpu.known) {
        if (connection->was_asked)
            return sbn_fail(error, SBN_ERR_PROTOCOL, "the client did not say which GPU it uses");
        connection_send(connection, SBN_MESSAGE_WHICH_GPU, NULL);
        /* Starting the CUDA driver can take long. */
        uv_timer_start(&connection->deadline, on_deadline, GPU_ANSWER_SECONDS * UINT64_C(1000), 0);
        connection->was_asked = true;
        return SBN_OK;
    }
    if (quota_check_join(connection, request, error) ||
        (message->descriptors[1] >= 0 &&
         watch_process(connection, &message->descriptors[1], error)) ||
        member_join(connection, request, message->descriptors[0], sbn_now(), error))
        return error->status;
    message->descriptors[0] = -1;
    uv_timer_stop(&connection->deadline);
    return SBN_OK;
}

static sbn_status send_report(struct connection *connection, struct sbn_error *error)
{
    int file = report_write(connection->server, connection->uid);
    if (file < 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon cannot write its report: %m");
    sbn_message_send(connection->socket, SBN_MESSAGE_REPORT, NULL, &file, 1);
    close(file);
    connection_close(connection);
    return SBN_OK;
}

/* On success the connection may be closed already. */
static sbn_status handle(struct connection *connection, struct sbn_message *message,
                         struct sbn_error *error)
{
    struct member *member = connection->member;
    if (message->type == SBN_MESSAGE_LEAVE) {
        if (member)
            member_leave(member, message->body.last_reply);
        else
            connection_send(connection, SBN_MESSAGE_RELEASED, NULL);
        return SBN_OK;
    }
    if (message->type == SBN_MESSAGE_JOIN && !member)
        return join(connection, message, error);
    if (message->type == SBN_MESSAGE_STATUS && !member)
        return send_report(connection, error);
    if (message->type == SBN_MESSAGE_WHICH_COORDINATOR && !member) {
        connection_send(connection, SBN_MESSAGE_COORDINATOR,
                        connection->server->config.cluster.advertised);
        connection_close(connection);
        return SBN_OK;
    }
    return sbn_fail(error, SBN_ERR_PROTOCOL, "a message of type %d came out of turn",
                    message->type);
}

static void on_readable(uv_poll_t *watch, int status, int events)
{
    struct connection *connection = watch->data;
    struct sbn_message message;
    struct sbn_error error;
    enum sbn_receipt receipt = receive(connection, &message, &error);
    if (receipt == SBN_UNREADABLE ||
        (receipt == SBN_RECEIVED && handle(connection, &message, &error)))
        connection_refuse(connection, &error);
    else if (receipt == SBN_HUNG_UP || (receipt == SBN_NOTHING_YET && status < 0))
        connection_close(connection);
    discard_descriptors(connection, &message);
}

void connection_open(struct server *server, int socket)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection || getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
        uv_poll_init(server->loop, &connection->socket_watch, socket) != 0) {
        log_warning("cannot take on a client: %m");
        free(connection);
        close(socket);
        return;
    }
    connection->server = server;
    connection->pid = peer.pid;
    connection->uid = peer.uid;
    connection->socket = socket;
    connection->process = -1;
    uv_timer_init(server->loop, &connection->deadline);
    connection->socket_watch.data = connection->deadline.data = connection;
    connection->open_handles = 2;
    DL_APPEND(server->connections, connection);
    uv_poll_start(&connection->socket_watch, UV_READABLE, on_readable);
    uv_timer_start(&connection->deadline, on_deadline, FIRST_MESSAGE_SECONDS * UINT64_C(1000), 0);
    struct sbn_error refusal;
    sbn_error_set(&refusal, SBN_ERR_DAEMON, "the daemon is private to uid %u", geteuid());
    if (!sbn_socket_admits(server->socket_path, socket) ||
        quota_check_connection(connection, &refusal))
        connection_refuse(connection, &refusal);
}
