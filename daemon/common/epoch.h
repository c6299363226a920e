/* What workers and the coordinator tell each other, through their daemons.
 *
 * An epoch is one set of workers, one on each node. The coordinator takes them through the phases
 * together. Once they are connected they exchange without it, and report only when in doubt. */
#pragma once

#include "daemon/common/address.h"
#include "daemon/common/schedule.h"
#include "proto/segment.h"

enum { HOST_NAME_SIZE = 65, CARD_MAX = 8192, SETTINGS_SIZE = 512 };

/* A node's neighbours, and node 0. */
enum { MAX_CONTACTS = SCHEDULE_MAX_NEIGHBOURS + 1 };

enum transport_kind { TRANSPORT_UCX, TRANSPORT_NCCL };

enum phase {
    PHASE_NONE,
    PHASE_OPEN,      /* it holds the segments' locks, and has a card */
    PHASE_ADMITTING, /* it knows where to resume, and lets its neighbours in */
    PHASE_CONNECTED, /* it lets nobody in any more, and serves */
};

/* How to reach a worker. Nodes whose settings differ must not connect. */
struct card {
    char settings[SETTINGS_SIZE];
    uint32_t size;
    uint8_t bytes[CARD_MAX];
};

struct contact {
    uint32_t node;
    struct address address;
    struct card card;
};

enum departure { PRESENT, LEFT, DIED };

/* One rank in the exchange that its node is gathering. */
struct attendance {
    uint8_t departure;
    uint8_t abandoned, gpu_timed_out;
    uint8_t out_of_turn; /* it posted a number that it could not have reached */
    uint8_t posted;
    uint64_t rejected;
    uint64_t posted_at;
    struct sbn_header request; /* a copy, not yet checked */
};

static inline bool is_gone(const struct attendance *rank)
{
    return rank->departure != PRESENT || rank->abandoned || rank->gpu_timed_out;
}

/* A node's side of an exchange. Its ranks hold every earlier reply. */
struct report {
    uint64_t sequence;
    uint8_t concerned; /* it asks the coordinator to look into this exchange */
    uint32_t count;
    /* Of the first rank with the most rejections, and of the first that gave up without posting. */
    struct sbn_error rejection, abandonment;
    struct attendance ranks[SBN_MAX_NODE_RANKS];
};
