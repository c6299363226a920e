/* What workers and the coordinator tell each other, through their daemons.
 *
 * A generation is one set of workers, one on each node. The coordinator takes them through the
 * phases together. Once they are connected they exchange without it, and report only when an
 * exchange fails or is late. */
#pragma once

#include "daemon/common/common.h"
#include "daemon/protocol/schedule.h"

enum { HOST_NAME_SIZE = 65, WORKER_ADDRESS_MAX = 8192, SETTINGS_SIZE = 512 };

/* A node's neighbours, and node 0. */
enum { MAX_REMOTE_WORKERS = SCHEDULE_MAX_NEIGHBOURS + 1 };

enum transport_kind { TRANSPORT_UCX, TRANSPORT_NCCL };
static const char *const transport_names[] = {"ucx", "nccl"};

enum phase {
    PHASE_NONE,
    PHASE_OPEN,      /* it holds the segments' locks, and has an address */
    PHASE_ADMITTING, /* it knows where to resume, and lets its neighbours in */
    PHASE_CONNECTED, /* it lets nobody in any more, and serves */
};
static const struct state phases[] = {{"starting", TO(PHASE_OPEN)},
                                      {"open", TO(PHASE_ADMITTING)},
                                      {"admitting", TO(PHASE_CONNECTED)},
                                      {"connected", 0}};

/* As the transport gives it. Workers whose settings differ must not connect. */
struct worker_address {
    char settings[SETTINGS_SIZE];
    uint32_t size;
    uint8_t bytes[WORKER_ADDRESS_MAX];
};

struct remote_worker {
    uint32_t node;
    struct address ip;
    struct worker_address address;
};

enum departure { PRESENT, LEFT, DIED };

/* One rank in the exchange that its worker is gathering. */
struct rank_progress {
    uint8_t departure;
    uint8_t abandoned;
    uint8_t out_of_turn; /* it posted a number that it could not have reached */
    uint8_t posted;
    uint8_t is_incomplete; /* its GPU has posted the header, but not yet all of the payload */
    uint64_t rejected;
    uint64_t posted_at;
    struct sbn_header request; /* a copy, not yet checked */
};

static inline bool is_awaited(const struct rank_progress *rank)
{
    return !rank->posted || rank->is_incomplete;
}

static inline bool is_gone(const struct rank_progress *rank)
{
    return rank->departure != PRESENT || rank->abandoned;
}

/* A node's side of an exchange. Its ranks hold every earlier reply. */
struct exchange_report {
    uint64_t sequence;
    uint8_t needs_diagnosis; /* it asks the coordinator to look into this exchange */
    uint32_t count;
    /* Of the first rank with the most rejections, and of the first that gave up without posting. */
    struct sbn_error rejection, abandonment;
    struct rank_progress ranks[SBN_MAX_NODE_RANKS];
};
