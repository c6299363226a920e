/* How a pass is spread over the GPU.
 *
 * A thread takes one pack at a time: 16 bytes of a line, which is a plane or a row. A block takes a
 * tile of channels. Where the tiles alone would leave multiprocessors idle, each is split among
 * several blocks. Who adds what depends on shapes and strides but not on addresses, so sums repeat
 * bit for bit.
 *
 * A small layer takes as long as one thread's instructions, so the host works out all that it can.
 */
#pragma once

#include "kernels/layer.h"

enum {
    SBN_CUDA_THREADS = 256,
    SBN_CUDA_WARP = 32,
    SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR = 2,
    SBN_CUDA_PACK_BYTES = 16,
    SBN_CUDA_PACKS_IN_FLIGHT = 4,
    /* What the workspace has room for, when tiles are split. */
    SBN_CUDA_MAX_SPLIT_TILES = 2048,
    SBN_CUDA_MAX_PARTIAL_SUMS = 131072,
    /* The same, for a call in one launch. */
    SBN_CUDA_MAX_RELAYED_CHANNELS = 8192,
    SBN_CUDA_MAX_WAITING_BLOCKS = 1024,
    /* In a long wait, such a call keeps a block for every so many multiprocessors. */
    SBN_CUDA_PATIENT_SHARE = 8,
};

enum sbn_cuda_pass {
    SBN_CUDA_REDUCE,
    SBN_CUDA_REDUCE_UNSPLIT, /* there is no workspace */
    SBN_CUDA_TRANSFORM,
    SBN_CUDA_BOTH_PASSES, /* in one wave, if it can */
};

struct sbn_cuda_distance {
    int64_t lines, packs;
};

/* For sbn_cuda_divide. */
struct sbn_cuda_reciprocal {
    uint32_t scaled;
};

struct sbn_cuda_plan {
    enum sbn_arrangement arrangement; /* short planes may be walked as rows */
    bool regular; /* every pack is whole and aligned, and lines count in 32 bits */
    int tiles, splits;
    int update_blocks; /* further blocks of the transform, for running statistics or coefficients */
    int tile_channels;
    int tile_columns; /* more than the channels where rows are folded */
    int team;         /* planes: the threads of a channel; rows: the threads across a line */
    int members;      /* the sums that a block holds for each channel */
    int fold;         /* rows in a line */
    int run;          /* adjacent values of a column in a line: 1, or a short plane */
    int member_adder_bits, split_adder_bits; /* 2^bits threads add up one channel */
    struct sbn_cuda_reciprocal per_tiles, per_team, per_run, per_tile_channels;
    int64_t lines, line_packs;
    struct sbn_cuda_distance step;      /* from one of a thread's packs to its next */
    struct sbn_cuda_distance last_step; /* from the first thread's first pack to its last */
};

struct sbn_cuda_plan sbn_cuda_make_plan(const struct sbn_layer *layer, int multiprocessors,
                                        enum sbn_cuda_pass pass);

/* Plans both passes of a training call for one launch. Returns false if the tensors would not stay
 * in a cache of that size between them, or the blocks cannot all run at once. */
bool sbn_cuda_plan_one_launch(const struct sbn_layer *layer, int multiprocessors, int cache_bytes,
                              struct sbn_cuda_plan *plan);

/* Exact while (dividend + 1) * divisor is at most 2^32. */
SBN_INLINE int sbn_cuda_divide(int dividend, struct sbn_cuda_reciprocal reciprocal)
{
    return (int)((uint64_t)(uint32_t)(dividend + 1) * reciprocal.scaled >> 32);
}

/* In elements. Not for strided tensors. */
SBN_INLINE int64_t sbn_cuda_line_stride(const struct sbn_tensors *tensors,
                                        const struct sbn_cuda_plan *plan, int role)
{
    const int64_t *strides = tensors->views[role].strides;
    return tensors->arrangement == SBN_ROWS ? strides[0] * plan->fold : strides[1];
}
