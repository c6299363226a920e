/* This daemon's peers, itself among them. Without a cluster it is the only one. */
#pragma once

#include "daemon/common/key_file.h"
#include "daemon/peers/peer.h"

#include <uv.h>

struct cluster {
    struct address listen;
    char advertised[SBN_ADDRESS_MAX]; /* HOST:PORT, as new ids name this daemon */
    uint8_t key[CLUSTER_KEY_SIZE];
    enum transport_kind transport;
};

struct network_events {
    void *context;
    void (*received)(void *context, struct peer *peer, const struct dispatch *dispatch);
    /* It has come up, gone down, or begun or ended a silence. A peer that was not dialled is freed
     * after it has gone down. */
    void (*changed)(void *context, struct peer *peer);
};

/* `cluster` may be NULL, and must otherwise last. Returns NULL on failure. */
struct network *network_open(uv_loop_t *loop, const char *host, const struct cluster *cluster,
                             struct network_events events, struct sbn_error *error);

/* Delivers what this daemon has sent to itself. Returns whether there was anything. */
bool network_deliver_own(struct network *network);

/* All dialled peers must have been released. No event follows, and the loop frees the rest. */
void network_close(struct network *network);
