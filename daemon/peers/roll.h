/* What the parts of the network share: the roll of peers. */
#pragma once

#include "daemon/common/log.h"
#include "daemon/peers/link.h"
#include "daemon/peers/network.h"

struct entry {
    struct peer peer; /* first, so that the one is the other */
    struct network *network;
    struct entry *prev, *next;
    struct link *link; /* NULL for this daemon, and between tries */
    struct dialling *dialling;
};

struct network {
    const struct cluster *cluster;
    struct network_events events;
    struct link_settings links;
    uint64_t serial;
    struct entry *dialled, *accepted, *strangers; /* the last have not proven the key yet */
    int stranger_count;
    struct log_budget complaints;

    /* This daemon as its own coordinator, and as that coordinator's node. */
    struct entry own_coordinator, own_node;
    struct letter *letters;

    int socket, spare;
    uv_poll_t listening;

    uint8_t encoded[DISPATCH_MAX];
    struct dispatch_room room;
};

/* dialling.c */

/* Returns NULL if memory runs out. */
struct entry *dialling_hold(struct network *network, const char *address);
void dialling_release(struct entry *entry);
void dialling_try_again(struct entry *entry, bool was_up);
void dialling_forget(struct entry *entry);

/* listening.c */

sbn_status listening_begin(struct network *network, struct sbn_error *error);

/* Logs why a stranger was turned away, unless that happens too often. */
void listening_complain(struct network *network, const char *why);
