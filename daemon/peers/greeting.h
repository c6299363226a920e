/* The first frame in each direction between two daemons. Later releases may only add to its end. */
#pragma once

#include "daemon/common/epoch.h"
#include "daemon/peers/wire.h"

/* Daemons work together if their ranges overlap. The version covers the dispatches, the workers'
 * messages and the schedule. */
enum { CLUSTER_PROTOCOL_OLDEST = 1, CLUSTER_PROTOCOL_NEWEST = 1, GREETING_MAX = 1024 };

struct greeting {
    uint32_t oldest, newest;
    char release[32];
    char host[HOST_NAME_SIZE];
    uint16_t port;     /* where it listens */
    uint64_t instance; /* random, to tell when a daemon has dialled itself */
    uint8_t transport;
};

void wire_greeting(struct wire *wire, struct greeting *greeting);

/* Whether the two can work together. `who` names the other. */
sbn_status greeting_check(const struct greeting *ours, const struct greeting *theirs,
                          const char *who, struct sbn_error *error);

const char *transport_name(enum transport_kind transport);
