#include "daemon/syncbnd/connection.h"

#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/report.h"
#include "proto/clock.h"
#include "proto/segment_file.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utlist.h>

enum { FIRST_MESSAGE_SECONDS = 10 };

static void on_handle_closed(uv_handle_t *handle)
{
    struct connection *connection = handle->data;
    if (--connection->open_handles == 0)
        free(connection);
}

void connection_close(struct connection *connection, enum departure departure)
{
    /* Before the hang-up, from which a leaver knows that its place is free. */
    if (connection->group)
        group_remove(connection, departure);
    DL_DELETE(connection->server->connections, connection);
    uv_close((uv_handle_t *)&connection->deadline, on_handle_closed);
    uv_close((uv_handle_t *)&connection->socket_watch, on_handle_closed);
    close(connection->socket);
    if (connection->process >= 0) {
        uv_close((uv_handle_t *)&connection->process_watch, on_handle_closed);
        close(connection->process);
    }
    if (connection->segment >= 0)
        close(connection->segment);
}

/* A client whose socket is full or closed is not listening, and its hang-up follows. */
void connection_send_failure(struct connection *connection, const struct sbn_error *failure)
{
    sbn_message_send(connection->socket, SBN_MESSAGE_FAILURE, failure, NULL, 0);
}

void connection_admit(struct connection *connection, int doorbell)
{
    uv_timer_stop(&connection->deadline);
    if (sbn_message_send(connection->socket, SBN_MESSAGE_JOINED, NULL, &doorbell, 1))
        return;
    struct sbn_error failure;
    sbn_error_set(&failure, SBN_ERR_SYSTEM, "the daemon cannot pass on the worker's doorbell: %m");
    connection_send_failure(connection, &failure);
}

static void refuse(struct connection *connection, const struct sbn_error *why)
{
    log_warning("refused pid %d of uid %u: %s", connection->pid, connection->uid, why->text);
    connection_send_failure(connection, why);
    connection_close(connection, DIED);
}

static void on_deadline(uv_timer_t *timer)
{
    struct connection *connection = timer->data;
    if (connection->group) {
        group_time_out(connection);
        return;
    }
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_TIMEOUT, "the daemon got no request within %d s of connecting",
                  FIRST_MESSAGE_SECONDS);
    refuse(connection, &why);
}

static void on_process_exit(uv_poll_t *watch, int status, int events)
{
    /* It may have said goodbye first. */
    struct connection *connection = watch->data;
    struct sbn_message message;
    struct sbn_error ignored;
    bool left = sbn_message_receive(connection->socket, &message, &ignored) == SBN_RECEIVED &&
                message.type == SBN_MESSAGE_LEAVE;
    sbn_message_close_descriptors(&message);
    connection_close(connection, left ? LEFT : DIED);
}

/* Takes the descriptor if it succeeds. */
static sbn_status watch_process(struct connection *connection, int *process,
                                struct sbn_error *error)
{
    /* Signal 0 does nothing, and only a pidfd gets as far as a verdict on it. */
    bool is_pidfd = syscall(SYS_pidfd_send_signal, *process, 0, NULL, 0) == 0 || errno != EBADF;
    if (!is_pidfd ||
        uv_poll_init(connection->server->loop, &connection->process_watch, *process) != 0)
        return sbn_fail(error, SBN_ERR_PROTOCOL, "the join's second descriptor is not a pidfd");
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
    struct sbn_join *request = &message->body.join;
    request->id[sizeof request->id - 1] = '\0';
    if (sbn_join_check(request, error) || sbn_segment_check(message->descriptors[0], error) ||
        (message->descriptors[1] >= 0 &&
         watch_process(connection, &message->descriptors[1], error)))
        return error->status;
    connection->segment = message->descriptors[0];
    message->descriptors[0] = -1;
    connection->rank = request->rank;
    connection->timeout_ns = request->timeout_ns;
    uv_timer_start(&connection->deadline, on_deadline, request->timeout_ns / SBN_MILLISECOND + 1,
                   0);
    return group_add(connection, request, error);
}

static sbn_status send_report(struct connection *connection, struct sbn_error *error)
{
    int file = report_write(connection->server, connection->uid);
    if (file < 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon cannot write its report: %m");
    sbn_message_send(connection->socket, SBN_MESSAGE_REPORT, NULL, &file, 1);
    close(file);
    connection_close(connection, LEFT);
    return SBN_OK;
}

/* On success the connection may be closed already. */
static sbn_status handle(struct connection *connection, struct sbn_message *message,
                         struct sbn_error *error)
{
    if (message->type == SBN_MESSAGE_LEAVE) {
        connection_close(connection, LEFT);
        return SBN_OK;
    }
    if (message->type == SBN_MESSAGE_JOIN && !connection->group)
        return join(connection, message, error);
    if (message->type == SBN_MESSAGE_STATUS && !connection->group)
        return send_report(connection, error);
    return sbn_fail(error, SBN_ERR_PROTOCOL, "a message of type %d came out of turn",
                    message->type);
}

static void on_readable(uv_poll_t *watch, int status, int events)
{
    struct connection *connection = watch->data;
    struct sbn_message message;
    struct sbn_error error;
    enum sbn_receipt receipt = sbn_message_receive(connection->socket, &message, &error);
    if (receipt == SBN_RECEIVED) {
        if (handle(connection, &message, &error))
            refuse(connection, &error);
        sbn_message_close_descriptors(&message);
    } else if (receipt == SBN_UNREADABLE) {
        refuse(connection, &error);
    } else if (receipt == SBN_HUNG_UP || status < 0) {
        connection_close(connection, DIED);
    }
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
    connection->process = connection->segment = -1;
    uv_timer_init(server->loop, &connection->deadline);
    connection->socket_watch.data = connection->deadline.data = connection;
    connection->open_handles = 2;
    DL_APPEND(server->connections, connection);
    uv_poll_start(&connection->socket_watch, UV_READABLE, on_readable);
    uv_timer_start(&connection->deadline, on_deadline, FIRST_MESSAGE_SECONDS * UINT64_C(1000), 0);
}
