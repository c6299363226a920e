/* A worker's dealings with its ranks' segments. What a rank writes is untrusted: control fields are
 * copied and then checked, and the payload is only ever computed on. */
#pragma once

#include "daemon/protocol/protocol.h"
#include "daemon/worker/transport/transport.h"
#include "proto/words.h"

enum { NO_RANK = -1, ALL_RANKS = -2 };

/* What the worker has of a request, beside its header. */
struct payload_progress {
    bool is_in_words;
    struct sbn_word_form form;
    uint32_t landed; /* channels, if it is in words */
    bool is_cached;  /* if it is not */
};

struct local_ranks {
    struct worker_control *control;
    int size;
    struct sbn_segment *segments[SBN_MAX_NODE_RANKS];
    uint64_t gpus[SBN_MAX_NODE_RANKS];
    bool gpus_changed;
    uint64_t gpu_numa_nodes; /* a bit for each that a rank's GPU is near */
    bool serves_gpus;
    int audience; /* who has been told that the worker sleeps */

    uint64_t sequence; /* the exchange that it is gathering */
    bool replays;      /* some rank of the group holds that reply already */
    uint64_t rejected; /* every rank's count of bad calls at the last exchange */
    uint64_t observed_at;
    int posted, last_to_post;
    int in_words, incomplete;   /* among those that have posted */
    int agreed;                 /* the first so many ranks */
    struct agreement agreement; /* of those */
    int merged;                 /* the first so many ranks are in the total */
    uint32_t merged_channels;   /* and so many channels of the next */
    struct rank_progress ranks[SBN_MAX_NODE_RANKS];
    bool answered[SBN_MAX_NODE_RANKS]; /* by an earlier worker */
    struct payload_progress payloads[SBN_MAX_NODE_RANKS];
};

/* Maps and locks the segments, which must stay open, and puts their reply counters in `control`.
 * `local` starts as zeros. */
sbn_status local_ranks_open(struct local_ranks *local, struct worker_control *control,
                            const int *segments, struct sbn_error *error);

void local_ranks_resume(struct local_ranks *local, uint64_t sequence, bool replays);

/* Brings `ranks` up to date, but for their payloads. Returns whether anything has changed. */
bool local_ranks_observe(struct local_ranks *local, uint64_t now);

/* Replies with the whole group's total, and starts the next exchange. The total must be finished
 * unless all ranks have posted words, and `words` must hold it if any has. */
void local_ranks_reply(struct local_ranks *local, const struct partial *total,
                       const uint64_t *words);

/* Tells requests apart by their layer and direction. The header must have been checked. */
uint64_t layer_hash_of(const struct sbn_header *request);

/* Asks one rank, ALL_RANKS or NO_RANK to ring the doorbell with their news. */
void local_ranks_announce_sleep(struct local_ranks *local, int audience);
bool local_ranks_may_post_silently(const struct local_ranks *local);

/* By the ranks' own word, so only hints. The time is SBN_NEVER if one is not waiting. */
uint64_t local_ranks_all_wait_since(const struct local_ranks *local);

/* Likewise, a rank that is not waiting and last ran on this CPU, or NO_RANK. */
int local_ranks_working_on(const struct local_ranks *local, int cpu);
