/* The socket that clients connect to. */
#pragma once

#include "daemon/syncbnd/server.h"

struct listener {
    struct server *server;
    bool owns_files;
    char lock_path[PATH_MAX];
    int lock;
    int socket;
    int spare; /* given up to turn a client away properly when descriptors run out */
    uv_poll_t watch;
};

/* `given` is a socket that listens already, or -1 to make one. That takes over a socket file that a
 * dead daemon left, and nothing else. */
sbn_status listener_open(struct listener *listener, struct server *server, int given,
                         struct sbn_error *error);

/* Removes the files, but leaves the socket's for a successor: at that, a rank that is joining waits
 * a moment. `listener` must last until the loop ends. */
void listener_close(struct listener *listener, bool expects_successor);
