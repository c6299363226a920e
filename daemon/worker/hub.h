/* A worker's dealings with its ranks' segments. What a rank writes is untrusted: control fields are
 * copied and then checked, and the payload is only ever computed on. */
#pragma once

#include "daemon/worker/round.h"

struct hub {
    struct board *board;
    struct sbn_segment *segments[SBN_MAX_NODE_RANKS];
    uint64_t gpus[SBN_MAX_NODE_RANKS];
    bool gpus_changed;
    struct round round;
    struct sbn_slot total;
};

/* Maps the segments that the worker started with, and enrols their ranks. `hub` starts as zeros. */
sbn_status hub_open(struct hub *hub, struct board *board, struct sbn_error *error);

/* Brings the round up to date. Returns whether a rank has posted since the last look. */
bool hub_observe(struct hub *hub, uint64_t now);

/* Merges a round that is complete and sound, replies, and starts the next. */
void hub_serve(struct hub *hub, const struct sbn_header *request);

void hub_fail(struct hub *hub, const struct sbn_error *failure);
void hub_announce_sleep(struct hub *hub, bool sleeps);
bool hub_expects_silent_posts(const struct hub *hub);
