/* The daemon's state. One thread runs it all, on one libuv loop. Events only take note; after each
 * turn of the loop, the groups and the coordinator think. */
#pragma once

#include "daemon/common/log.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/syncbnd/config.h"

enum { CRASHES_KEPT = 3 };

/* Since the daemon started, and without probes. */
struct totals {
    struct counts counts;
    int most_ranks; /* of one group on this node */
    uint64_t failures[SBN_STATUS_COUNT], refusals[SBN_STATUS_COUNT];
    uint64_t recoveries, crashes;
    uint64_t crashed_at[CRASHES_KEPT]; /* in turn */
    uint64_t failed_start_at;          /* of a worker; 0 once another has started */
};

struct server {
    uv_loop_t *loop;
    struct config config;
    const char *socket_path;
    char host[HOST_NAME_SIZE];
    enum log_level log_level;
    uint64_t started_at;
    time_t start_date;
    char folder[PATH_MAX / 2]; /* of this program */

    /* Held open, so that an upgrade on disk cannot give this daemon another release's worker. */
    int worker_program;
    char **worker_environment;

    struct network *network;
    struct coordinator coordinator;
    struct connection *connections;
    struct group *groups;
    struct log_budget refusals;
    struct partner *partners;
    struct epitaph *history;
    struct totals totals;

    uv_prepare_t thinking;
    uv_timer_t alarm;
};

/* The fields above `network` must be set. */
sbn_status server_start(struct server *server, struct sbn_error *error);

/* Hangs up on everyone. Their groups go on with the next daemon. */
void server_stop(struct server *server);
