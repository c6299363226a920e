/* The memory that syncbnd shares with one worker. Through it the daemon never waits for a worker,
 * and a busy worker gets its commands without a system call. A worker talks to the network, so the
 * daemon copies what it writes, and then checks the copy. */
#pragma once

#include "daemon/protocol/generation.h"
#include "daemon/protocol/worker_stats.h"
#include "proto/id.h"

/* The descriptors that a worker starts with. */
enum {
    /* Each side writes a byte here when it has changed the shared memory. The doorbell would not
     * do, since a rank could jam it. */
    WORKER_SOCKET = 3,
    WORKER_DOORBELL,
    WORKER_CONTROL,
    WORKER_PROGRAM,
    WORKER_FIRST_SEGMENT, /* the others follow, in rank order */
};

enum { WORKER_CONTROL_VERSION = 5 };

enum sandbox_mode { SANDBOX_ON, SANDBOX_LOG, SANDBOX_OFF };
static const char *const sandbox_names[] = {"on", "log", "off"};

/* Writer: the daemon, before the worker starts. */
struct worker_config {
    /* From the daemon's configuration. */
    enum log_level log_level;
    enum sandbox_mode sandbox;
    cpu_set_t cpus;          /* to pin the worker to; may be empty */
    char key_file[PATH_MAX]; /* for the worker to lock itself out of; may be empty */
    enum transport_kind transport;
    char nccl_library[PATH_MAX];
    struct address ip; /* the daemon may have a wildcard here, but a worker gets none */

    /* From the group. */
    char name[SBN_GROUP_NAME_SIZE];
    uint64_t tag; /* tells this generation's messages from any other's */
    uint32_t node, nodes;
    uint32_t ranks; /* on this node */
    bool is_tcp_only;
    uint8_t gpu[16]; /* for NCCL */
};

static inline bool uses_nccl(const struct worker_config *config)
{
    return config->nodes > 1 && config->transport == TRANSPORT_NCCL;
}

struct worker_control {
    uint32_t version;
    struct worker_config config;

    /* Writer: the daemon. */
    alignas(128) struct {
        uint64_t heartbeat;
        uint64_t watched; /* report on every exchange up to this one */
        uint32_t phase;   /* the one to reach */
        uint8_t departures[SBN_MAX_NODE_RANKS];

        /* From PHASE_ADMITTING on.  */
        uint64_t resume_at;
        uint32_t replays; /* some rank holds that exchange's reply already */
        uint32_t remote_count;
        struct remote_worker remotes[MAX_REMOTE_WORKERS];
    } commands;

    /* Writer: the worker. */
    alignas(128) struct {
        uint64_t echo; /* of the heartbeat */
        uint64_t exchanges;
        uint32_t phase;
        uint8_t gpu_use[SBN_MAX_NODE_RANKS]; /* SBN_GPU_UNKNOWN for a rank with no GPU */

        /* From PHASE_OPEN on. */
        uint64_t fewest_replies, most_replies;
        struct worker_address address;

        uint32_t has_failed; /* `error` is set, and the worker does no more */
        struct sbn_error error;

        uint64_t report_version; /* odd while it is being written */
        struct exchange_report report;

        struct worker_stats stats;
    } worker;
};
