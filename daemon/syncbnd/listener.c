#include "daemon/syncbnd/listener.h"

#include "daemon/syncbnd/connection.h"
#include "daemon/syncbnd/discard.h"
#include "proto/endpoint.h"

#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static void make_directory(struct sockaddr_un address)
{
    /* If this fails, so does the next step, with a better message. */
    mode_t before = umask(0);
    mkdir(dirname(address.sun_path), 0755);
    umask(before);
}

/* The lock keeps two daemons that start together from each replacing the other's socket. */
static sbn_status take_lock(struct listener *listener, struct sbn_error *error)
{
    const char *path = listener->server->socket_path;
    snprintf(listener->lock_path, sizeof listener->lock_path, "%s.lock", path);
    for (;;) {
        listener->lock = open(listener->lock_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (listener->lock < 0)
            return sbn_fail(error, SBN_ERR_SYSTEM,
                            "cannot listen on %s (%m); choose a place that this user can write to, "
                            "with --socket or SYNCBN_SOCKET",
                            path);
        if (flock(listener->lock, LOCK_EX | LOCK_NB) != 0) {
            sbn_error_set(error, SBN_ERR_SYSTEM,
                          errno == EWOULDBLOCK ? "another syncbnd is serving %s"
                                               : "cannot lock %s: %m",
                          path);
            close(listener->lock);
            return SBN_ERR_SYSTEM;
        }
        /* A daemon on its way out may have removed the file since we opened it. */
        struct stat file;
        if (fstat(listener->lock, &file) != 0 || file.st_nlink > 0)
            return SBN_OK;
        close(listener->lock);
    }
}

static void drop_lock(const struct listener *listener)
{
    unlink(listener->lock_path);
    close(listener->lock);
}

static sbn_status remove_stale_socket(const struct sockaddr_un *address, struct sbn_error *error)
{
    const char *path = address->sun_path;
    struct stat file;
    if (lstat(path, &file) != 0)
        return SBN_OK;
    if (!S_ISSOCK(file.st_mode))
        return sbn_fail(error, SBN_ERR_SYSTEM, "%s exists and is not a socket; choose another path",
                        path);
    int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool stale = connect(probe, (const struct sockaddr *)address, sizeof *address) != 0 &&
                 errno == ECONNREFUSED;
    close(probe);
    if (!stale)
        return sbn_fail(error, SBN_ERR_SYSTEM, "another program is listening on %s", path);
    unlink(path);
    return SBN_OK;
}

static sbn_status bind_socket(struct listener *listener, const struct sockaddr_un *address,
                              struct sbn_error *error)
{
    listener->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener->socket < 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot open a socket: %m");
    /* Open to all: the directory decides who gets here, and an id who joins a group. */
    mode_t before = umask(0111);
    struct sockaddr_un encoded = *address;
    bool bound =
        bind(listener->socket, (struct sockaddr *)&encoded, sbn_socket_encode(&encoded)) == 0;
    umask(before);
    if (bound && listen(listener->socket, SOMAXCONN) == 0)
        return SBN_OK;
    sbn_error_set(error, SBN_ERR_SYSTEM, "cannot listen on %s: %m", address->sun_path);
    close(listener->socket);
    return SBN_ERR_SYSTEM;
}

static void turn_away(struct listener *listener)
{
    close(listener->spare);
    int client = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (client >= 0) {
        struct sbn_error refusal;
        sbn_error_set(&refusal, SBN_ERR_LIMIT,
                      "the daemon has too many open files; raise its limit (ulimit -n)");
        listener->server->totals.refusals[refusal.status]++;
        if (log_allows(&listener->server->refusals))
            log_warning("refused a client: %s", refusal.text);
        sbn_message_send(client, SBN_MESSAGE_FAILURE, &refusal, NULL, 0);
        haste_begin();
        close(client);
        haste_end();
    }
    listener->spare = open("/", O_PATH | O_CLOEXEC);
}

static void on_connection(uv_poll_t *watch, int status, int events)
{
    struct listener *listener = watch->data;
    int client = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (client >= 0)
        connection_open(listener->server, client);
    else if (errno == EMFILE || errno == ENFILE)
        turn_away(listener);
}

static sbn_status make_socket(struct listener *listener, struct sbn_error *error)
{
    struct sockaddr_un address;
    if (sbn_socket_address(listener->server->socket_path, &address, error))
        return error->status;
    if (address.sun_path[0] == '@')
        return bind_socket(listener, &address, error);
    listener->owns_files = true;
    make_directory(address);
    if (take_lock(listener, error))
        return error->status;
    if (!remove_stale_socket(&address, error) && !bind_socket(listener, &address, error))
        return SBN_OK;
    drop_lock(listener);
    return error->status;
}

static void release_socket(const struct listener *listener, bool expects_successor)
{
    if (listener->owns_files && !expects_successor)
        unlink(listener->server->socket_path);
    close(listener->socket);
    if (listener->owns_files)
        drop_lock(listener);
}

sbn_status listener_open(struct listener *listener, struct server *server, int given,
                         struct sbn_error *error)
{
    *listener = (struct listener){.server = server, .socket = given, .watch.data = listener};
    if (given < 0 && make_socket(listener, error))
        return error->status;
    int result = uv_poll_init(server->loop, &listener->watch, listener->socket);
    if (result != 0) {
        release_socket(listener, false);
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot watch the socket: %s", uv_strerror(result));
    }
    uv_poll_start(&listener->watch, UV_READABLE, on_connection);
    listener->spare = open("/", O_PATH | O_CLOEXEC);
    return SBN_OK;
}

void listener_close(struct listener *listener, bool expects_successor)
{
    uv_close((uv_handle_t *)&listener->watch, NULL);
    close(listener->spare);
    release_socket(listener, expects_successor);
}
