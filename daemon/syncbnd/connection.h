/* One client. It asks a question, or joins a group and stays until it leaves or dies. */
#pragma once

#include "daemon/syncbnd/server.h"
#include "proto/message.h"

struct connection {
    struct server *server;
    struct connection *prev, *next;
    pid_t pid; /* from the kernel */
    uid_t uid;

    int socket;
    int process; /* the client's pidfd, or -1 */
    uv_poll_t socket_watch, process_watch;
    uv_timer_t deadline; /* for being a member or gone */
    bool was_asked;      /* for its GPU */
    int open_handles;

    struct member *member; /* NULL unless it is one */
};

/* Takes the socket. */
void connection_open(struct server *server, int socket);

/* A client that does not read misses what it is sent, which harms nobody else. */
void connection_send(struct connection *connection, enum sbn_message_type type, const void *body);

/* Tells a member that its group has formed. */
void connection_admit(struct connection *connection, int doorbell);

/* Logs and sends the reason, and closes it. */
void connection_refuse(struct connection *connection, const struct sbn_error *why);

/* The memory is freed later, by the loop. A member that has not said goodbye counts as dead. */
void connection_close(struct connection *connection);
