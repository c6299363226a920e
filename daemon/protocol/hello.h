/* The first frame in each direction between two daemons. Later releases may only add to its end. */
#pragma once

#include "daemon/protocol/generation.h"
#include "daemon/protocol/wire.h"
#include "proto/id.h"

/* Daemons work together if their ranges overlap. The version covers the cluster messages, the
 * workers' messages and the schedule. */
enum { CLUSTER_PROTOCOL_OLDEST = 3, CLUSTER_PROTOCOL_NEWEST = 3, HELLO_MAX = 1024 };

struct hello {
    uint32_t oldest, newest;
    char release[32];
    char host[HOST_NAME_SIZE];
    uint16_t port;     /* where it listens */
    uint64_t instance; /* random, to tell when a daemon has dialled itself */
    uint8_t transport;
    char advertised[SBN_ADDRESS_MAX]; /* from version 2 */
};

void wire_hello(struct wire *wire, struct hello *hello);

/* Whether the two can work together. `who` names the other. */
sbn_status hello_check(const struct hello *ours, const struct hello *theirs, const char *who,
                       struct sbn_error *error);
