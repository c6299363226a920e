/* A worker's dealings with its ranks' segments. What a rank writes is untrusted: control fields are
 * copied and then checked, and the payload is only ever computed on. */
#pragma once

#include "daemon/common/board.h"
#include "daemon/worker/partial.h"

struct hub {
    struct board *board;
    int size;
    struct sbn_segment *segments[SBN_MAX_NODE_RANKS];
    uint64_t gpus[SBN_MAX_NODE_RANKS];
    bool gpus_changed;
    uint64_t gpu_numa_nodes; /* a bit for each that a rank's GPU is near */
    bool serves_gpus;

    uint64_t sequence; /* the exchange that it is gathering */
    bool replays;      /* some rank of the group holds that reply already */
    uint64_t rejected; /* every rank's count of bad calls at the last exchange */
    int posted;
    struct attendance ranks[SBN_MAX_NODE_RANKS];
    bool answered[SBN_MAX_NODE_RANKS]; /* by an earlier worker */
};

/* Maps and locks the segments, which must stay open, and puts their reply counters on the board.
 * `hub` starts as zeros. */
sbn_status hub_open(struct hub *hub, struct board *board, const int *segments,
                    struct sbn_error *error);

void hub_resume(struct hub *hub, uint64_t sequence, bool replays);

/* Brings `ranks` up to date. Returns whether anything has changed. */
bool hub_observe(struct hub *hub, uint64_t now);

/* Merges the requests, once all are posted. Returns false if they are not fit for that. */
bool hub_merge(const struct hub *hub, struct partial *total);

/* Finishes the whole group's total, replies, and starts the next exchange. Returns false if the
 * total is not fit for that. */
bool hub_reply(struct hub *hub, struct partial *total);

/* Tells requests apart by their layer and direction. The header must have been checked. */
uint64_t hub_layer_hash(const struct sbn_header *request);

void hub_announce_sleep(struct hub *hub, bool sleeps);
bool hub_expects_silent_posts(const struct hub *hub);

/* By the ranks' own word, so only hints. The time is SBN_NEVER if one has yet to post. */
uint64_t hub_all_wait_since(const struct hub *hub);
bool hub_has_rank_on(const struct hub *hub, int cpu);
