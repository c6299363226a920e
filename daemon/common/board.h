/* What syncbnd and one worker share. With it, a status report never waits for a worker, and a busy
 * worker learns of a departure without a system call. */
#pragma once

#include "proto/id.h"
#include "proto/segment.h"

/* The descriptors that a worker starts with. */
enum {
    /* A socket. The worker writes a byte when it is ready, and the daemon one when it has changed
     * the board. It is not the doorbell, which a rank could jam. */
    WORKER_LINK = 3,
    WORKER_DOORBELL,
    WORKER_BOARD,
    WORKER_FIRST_SEGMENT, /* the others follow, in rank order */
};

enum { BOARD_VERSION = 1, HOST_NAME_SIZE = 65 };

enum departure { PRESENT, LEFT, DIED };

struct board_rank {
    int32_t pid;        /* writer: the daemon, before the worker starts */
    uint32_t departure; /* writer: the daemon */
    uint32_t gpu_use;   /* writer: the worker; SBN_GPU_UNKNOWN for a rank with no GPU */
    uint64_t posted;    /* writer: the worker, once it has waited a while */
};

struct board {
    /* Writer: the daemon, before the worker starts. */
    uint32_t version;
    uint32_t log_level;
    int32_t size;
    char name[SBN_GROUP_NAME_SIZE];
    char host[HOST_NAME_SIZE];

    /* Writer: the worker. */
    uint64_t exchanges;
    uint64_t waiting_since; /* 0, or `awaited` is what some ranks have asked for */
    struct sbn_header awaited;
    uint32_t failed; /* `failure` is set */
    struct sbn_error failure;

    struct board_rank ranks[SBN_MAX_NODE_RANKS];
};
