/* The daemon's state. One thread runs it all, on one libuv loop. Events only take note; after each
 * turn of the loop, the groups and the coordinator think. */
#pragma once

#include "daemon/common/log.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/syncbnd/config.h"

struct server {
    uv_loop_t *loop;
    struct config config;
    const char *socket_path;
    char host[HOST_NAME_SIZE];
    enum log_level log_level;
    uint64_t started_at;

    /* Held open, so that an upgrade on disk cannot give this daemon another release's worker. */
    int worker_program;
    char **worker_environment;

    struct network *network;
    struct coordinator coordinator;
    struct connection *connections;
    struct group *groups;
    struct log_budget refusals;

    uv_prepare_t thinking;
    uv_timer_t alarm;
};

/* The fields above `network` must be set. */
sbn_status server_start(struct server *server, struct sbn_error *error);

/* Hangs up on everyone. Their groups go on with the next daemon. */
void server_stop(struct server *server);
