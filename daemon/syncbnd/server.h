/* The daemon's state. One thread runs it all, on one libuv loop. */
#pragma once

#include "daemon/common/board.h"
#include "daemon/common/log.h"

#include <limits.h>
#include <uv.h>

struct server {
    uv_loop_t *loop;
    const char *socket_path;
    char worker_path[PATH_MAX];
    char host[HOST_NAME_SIZE];
    enum log_level log_level;
    uint64_t started_at;
    struct connection *connections;
    struct group *groups;
};
