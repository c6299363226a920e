/* The segment: the memory that one rank shares with its group's worker.
 *
 * The rank creates it and keeps it for the life of the group. Exchanges are numbered from 1. A rank
 * posts s+1 only after reply s, which exists only after every rank has posted s, so ranks are at
 * most one exchange apart. Two request slots, used in turn, therefore hold all that a worker needs
 * to compute any missing reply, and the worker itself holds nothing that matters.
 *
 * Most of it is never touched, and takes no memory. */
#pragma once

#include "proto/inline.h"
#include "proto/status.h"

#include <assert.h>
#include <stdalign.h>
#include <stddef.h>

enum { SBN_SEGMENT_MAGIC = 0x47455342, SBN_SEGMENT_VERSION = 1, SBN_MAX_ARRAYS = 3 };

enum sbn_operation {
    SBN_OP_MOMENTS = 1,
    SBN_OP_SUMS,
    /* Empty, and agrees with any request. The reply carries the others' operation, or this one
     * once every rank sits out. */
    SBN_OP_SIT_OUT,
};

/* The arrays of a payload, in order. A request may leave out the last ones: they count as zeros. */
enum { SBN_SUM = 0, SBN_SUMSQ = 1, SBN_SHIFT = 2 };      /* a request for moments */
enum { SBN_MEAN = 0, SBN_INVSTD = 1, SBN_VARIANCE = 2 }; /* its reply */
enum { SBN_DOT = 1 }; /* sums, after SBN_SUM, in both directions */

struct sbn_header {
    uint32_t operation;
    uint32_t channels;
    uint32_t arrays;
    uint32_t layer_length;
    uint64_t count; /* values a channel */
    double eps;
    char layer[SBN_LAYER_MAX]; /* in requests only, with no terminator */
};

struct sbn_slot {
    struct sbn_header header;
    alignas(128) double payload[SBN_MAX_ARRAYS * SBN_MAX_CHANNELS];
};

/* Whether a kernel may poll for the reply. It would hold up a peer on the same GPU. */
enum sbn_gpu_use { SBN_GPU_UNKNOWN, SBN_GPU_EXCLUSIVE, SBN_GPU_SHARED };

struct sbn_segment {
    /* Writer: the rank, before it offers the segment. */
    struct {
        uint32_t magic;
        uint32_t version;
        uint64_t timeout_ns;
        uint8_t nonce[16];
    } identity;

    /* Writer: the rank's host, except where a field says GPU. */
    alignas(128) struct {
        uint64_t posted;        /* the host or the GPU, never both at once */
        uint64_t enqueued;      /* the last exchange that is on its way through a stream */
        uint64_t rejected;      /* collective calls that ended in a bad argument */
        uint64_t gpu;           /* a digest of the GPU's UUID, or 0 */
        uint32_t captured;      /* a CUDA graph may post at any time */
        uint32_t sleeps;        /* on `wakeups` */
        uint32_t abandoned;     /* `abandonment` is set */
        uint32_t gpu_timed_out; /* the GPU */
    } rank;

    /* Writer: the worker. */
    alignas(128) struct {
        uint64_t replied;
        uint32_t failed; /* `failure` is set */
        uint32_t sleeps; /* until the doorbell rings */
        uint32_t gpu_use;
    } worker;

    /* A futex. Whoever wakes the rank adds one: the worker, or another thread of the rank. */
    alignas(128) uint32_t wakeups;

    /* Writer: the worker, before the rank hears that it has joined. With these, a group that forms
     * again can tell its own segments from those of another run with the same id. */
    alignas(128) struct {
        uint64_t epoch;
        uint8_t roster[32]; /* BLAKE2b of all nonces, in rank order */
        uint32_t rank;
        uint32_t size;
        uint16_t node_of_rank[SBN_MAX_RANKS];
    } membership;

    struct sbn_error rejection;   /* writer: the rank; why its last call was rejected */
    struct sbn_error abandonment; /* writer: the rank, once */
    struct sbn_error failure;     /* writer: the worker, once */

    struct sbn_slot requests[2]; /* writer: whoever writes `posted` */
    struct sbn_slot reply;       /* writer: the worker */
};

static_assert(sizeof(struct sbn_header) == 288, "segment layout");
static_assert(offsetof(struct sbn_segment, rank) == 128, "segment layout");
static_assert(offsetof(struct sbn_segment, worker) == 256, "segment layout");
static_assert(offsetof(struct sbn_segment, membership) == 512, "segment layout");
static_assert(offsetof(struct sbn_segment, requests) == 39552, "segment layout");
static_assert(sizeof(struct sbn_segment) == 4759296, "segment layout");

/* Arrays start on cache lines and follow each other, so that a narrow layer touches few pages. */
SBN_INLINE size_t sbn_array_offset(uint32_t channels, uint32_t array)
{
    return (size_t)array * ((channels + 7) & ~7U);
}

SBN_INLINE double *sbn_array(struct sbn_slot *slot, uint32_t channels, uint32_t array)
{
    return slot->payload + sbn_array_offset(channels, array);
}

SBN_INLINE struct sbn_slot *sbn_request_slot(struct sbn_segment *segment, uint64_t sequence)
{
    return &segment->requests[sequence & 1];
}

/* The part of a checked header that has to be copied. */
SBN_INLINE size_t sbn_header_size(const struct sbn_header *header)
{
    return offsetof(struct sbn_header, layer) + header->layer_length;
}
