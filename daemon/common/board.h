/* What syncbnd and one worker share. With it, the daemon never waits for a worker, and a busy
 * worker gets its orders without a system call. A worker talks to the network, so the daemon copies
 * and then checks what it writes. */
#pragma once

#include "daemon/common/epoch.h"
#include "daemon/common/figures.h"
#include "proto/id.h"

#include <linux/limits.h>
#include <sched.h>

/* The descriptors that a worker starts with. */
enum {
    /* A socket, on which each side writes a byte when it has changed the board. It is not the
     * doorbell, which a rank could jam. */
    WORKER_LINK = 3,
    WORKER_DOORBELL,
    WORKER_BOARD,
    WORKER_PROGRAM,
    WORKER_FIRST_SEGMENT, /* the others follow, in rank order */
};

enum { BOARD_VERSION = 2 };

/* Writer: the daemon, before the worker starts. */
struct assignment {
    char name[SBN_GROUP_NAME_SIZE];
    uint64_t tag; /* tells this epoch's messages from any other's */
    uint32_t node, nodes;
    uint32_t ranks; /* on this node */
    uint64_t shortest_timeout_ns;
    cpu_set_t cpus; /* to pin the worker to; may be empty */

    /* Only across nodes. */
    enum transport_kind transport;
    struct address address;
    uint8_t gpu[16];
    char nccl_library[PATH_MAX];

    char key_file[PATH_MAX]; /* for the worker to lock itself out of; may be empty */
};

struct board {
    uint32_t version;
    uint32_t log_level;
    struct assignment assignment;

    /* Writer: the daemon. */
    alignas(128) struct {
        uint64_t ping;
        uint64_t watched; /* report on every exchange up to this one */
        uint32_t phase;   /* the one to reach */
        uint8_t departures[SBN_MAX_NODE_RANKS];

        /* From PHASE_ADMITTING on.  */
        uint64_t resume_at;
        uint32_t replays; /* some rank holds that exchange's reply already */
        uint32_t contact_count;
        struct contact contacts[MAX_CONTACTS];
    } orders;

    /* Writer: the worker. */
    alignas(128) struct {
        uint64_t echo;
        uint64_t exchanges;
        uint32_t phase;
        uint8_t gpu_use[SBN_MAX_NODE_RANKS]; /* SBN_GPU_UNKNOWN for a rank with no GPU */

        /* From PHASE_OPEN on. */
        uint64_t fewest_replies, most_replies;
        struct card card;

        uint32_t troubled; /* `trouble` is set, and the worker does no more */
        struct sbn_error trouble;

        uint64_t report_version; /* odd while it is being written */
        struct report report;

        struct figures figures;
    } worker;
};
