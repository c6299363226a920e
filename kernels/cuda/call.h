/* The argument of every CUDA kernel. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/cuda/plan.h"
#include "kernels/layer.h"
#include "proto/words.h"

/* What the counting kernel finds in a part of a mask. */
struct sbn_cuda_tally {
    int64_t count;
    int64_t nearness[SBN_PROBES]; /* all positions, less those from a probe to the next valid one */
};

/* How an exchange has ended. */
struct sbn_outcome {
    bool replied;
    uint64_t count;  /* of the whole group */
    int64_t batches; /* the layer's counter before it */
};

/* What the blocks of a call in one launch tell each other. There is one for each of the segment's
 * word slots, and the call before it clears it. Its words are their own flags too. */
struct sbn_cuda_relay {
    alignas(128) uint64_t reply[2 * SBN_CUDA_MAX_RELAYED_CHANNELS];
    alignas(128) uint64_t outcome[2]; /* the count and the counter, unless it has failed */
    unsigned channels;                /* that `reply` has to be cleared of */

    /* See deferral.cuh. A count or a block's number is stored plus one. */
    alignas(128) unsigned deferring;
    unsigned deferred_count, taken;
    unsigned deferred[SBN_CUDA_MAX_WAITING_BLOCKS];
};

/* Device memory, one for each group. It starts as zeros, and kernels leave the tickets at zero. */
struct sbn_cuda_workspace {
    uint64_t sequence; /* of the latest exchange, or 0 if the group is broken and it has failed */
    uint64_t count;    /* of the whole group, in its reply */
    int64_t batches;   /* the layer's counter before it */
    unsigned call_tickets;
    unsigned has_polled; /* a block of the collecting kernel has, and `sequence` says how it went */
    struct sbn_probes probes;                        /* of the latest mask */
    struct sbn_cuda_tally tallies[SBN_CUDA_THREADS]; /* one for each block that counts it */
    unsigned tile_tickets[SBN_CUDA_MAX_SPLIT_TILES];
    alignas(16) struct sbn_sums partial_sums[SBN_CUDA_MAX_PARTIAL_SUMS];
    double shifts[SBN_MAX_CHANNELS]; /* of split tiles */
    /* The request, as the tiles finish, and then what the transforming kernel needs of the reply.
     */
    alignas(16) double payload[SBN_MAX_ARRAYS * SBN_MAX_CHANNELS];

    alignas(128) unsigned turn;    /* see turn.cuh */
    alignas(128) unsigned started; /* blocks of a call in one launch */
    struct sbn_cuda_relay relays[SBN_WORD_SLOTS];
};

struct sbn_cuda_call {
    struct sbn_cuda_workspace *workspace; /* may be NULL in eval */
    int multiprocessors;
    int cache_bytes;
    bool overlaps; /* the kernels may start early; see sbn_cuda_preload */

    /* For training only. */
    bool collects;               /* the reducing kernel does; if not, a collecting one follows it */
    bool shares_the_gpu;         /* with a peer, for which waiting tiles would leave no room */
    struct sbn_segment *segment; /* as the device sees it */

    /* The launch fills these in. */
    struct sbn_cuda_plan plan;
    struct sbn_probes probes;
    bool is_gated; /* the transform's dy is what the reduction has stored */

    struct sbn_layer layer;
    struct sbn_header request;
};

#ifdef __cplusplus
}
#endif
