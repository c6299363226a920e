/* Another daemon, or this one, as groups and the coordinator see it. Nothing here calls back before
 * it returns: dispatches and changes arrive from the event loop. */
#pragma once

#include "daemon/peers/dispatch.h"

struct network;

struct peer {
    /* A coordinator that this node has dialled. It is dialled again and again until it is released.
     * Any other peer is a node that dialled this one, and lasts as long as its connection. */
    bool dialled;
    bool up;
    bool is_self;
    uint64_t serial;       /* of its connection; later ones have higher numbers */
    uint64_t silent_since; /* 0 while it is heard, and once it is down for another reason */

    /* Once it has been up. */
    char host[HOST_NAME_SIZE];
    struct address address;     /* where it listens */
    struct address own_address; /* where it can reach this daemon */

    struct sbn_error trouble; /* why it is down; SBN_OK during the first try */
    bool incompatible;        /* and trying again will not help */

    /* For whoever walks a list in which it occurs more than once. */
    uint64_t visit;
    uint32_t number;
};

/* `address` is HOST:PORT, or "" for this daemon. Returns NULL if memory runs out. */
struct peer *peer_dial(struct network *network, const char *address);
void peer_release(struct peer *peer);

/* To a peer that is down, it is dropped. */
void peer_send(struct peer *peer, const struct dispatch *dispatch);
