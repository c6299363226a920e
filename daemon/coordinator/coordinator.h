/* The daemon that a group's id names gathers its ranks, takes its nodes through each epoch, and
 * judges the exchanges that they report. It is never on the data path, and holds nothing that the
 * nodes cannot tell its successor.
 *
 * No I/O but peer.h: dispatches and the time go in, and dispatches come out. */
#pragma once

#include "daemon/peers/peer.h"

struct coordinator {
    struct network *network;
    uint64_t connect_patience; /* how long workers may take to connect to each other */
    struct assembly *assemblies;
    uint64_t visit;
};

void coordinator_receive(struct coordinator *coordinator, struct peer *from,
                         const struct dispatch *dispatch, uint64_t now);

/* It keeps no pointer to a node that is down. */
void coordinator_peer_changed(struct coordinator *coordinator, struct peer *peer, uint64_t now);

/* Acts on what it has heard. Returns when to call it again at the latest. */
uint64_t coordinator_think(struct coordinator *coordinator, uint64_t now);

/* Whether any group runs, or has only just ended for a node that was away. */
bool coordinator_is_needed(const struct coordinator *coordinator, uint64_t now);

/* Forgets everything, and tells nobody. */
void coordinator_clear(struct coordinator *coordinator);
