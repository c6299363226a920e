/* The socket that clients connect to. */
#pragma once

#include "daemon/syncbnd/server.h"

struct listener {
    struct server *server;
    char lock_path[PATH_MAX];
    int lock;
    int socket;
    int spare; /* given up to turn a client away properly when descriptors run out */
    uv_poll_t watch;
};

/* Takes over a socket file that a dead daemon left, and nothing else. */
sbn_status listener_open(struct listener *listener, struct server *server, struct sbn_error *error);

/* Removes the files, but leaves the socket's for a successor: at that, a rank that is joining waits
 * a moment. `listener` must last until the loop ends. */
void listener_close(struct listener *listener, bool expects_successor);
