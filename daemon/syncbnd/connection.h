/* One client. It asks for the status, or joins a group and stays until it leaves or dies. */
#pragma once

#include "daemon/syncbnd/server.h"

struct connection {
    struct server *server;
    struct connection *prev, *next;
    pid_t pid; /* from the kernel */
    uid_t uid;

    int socket;
    int process; /* the client's pidfd, or -1 */
    int segment; /* from its join until the worker has it, and otherwise -1 */
    uv_poll_t socket_watch, process_watch;
    uv_timer_t deadline; /* for the first message, and then for the join */
    int open_handles;

    struct group *group; /* NULL unless it is a member */
    int rank;
    uint64_t timeout_ns;
};

/* Takes the socket. */
void connection_open(struct server *server, int socket);

/* Tells a member that its group has formed. */
void connection_admit(struct connection *connection, int doorbell);

void connection_send_failure(struct connection *connection, const struct sbn_error *failure);

/* The memory is freed later, by the loop. A member departs in the way given. */
void connection_close(struct connection *connection, enum departure departure);
