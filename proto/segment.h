/* The segment: the memory that one rank shares with its group's worker.
 *
 * The rank creates it and keeps it for the life of the group. Exchanges are numbered from 1. A rank
 * posts s+1 only after reply s, which exists only after every rank has posted s, so ranks are at
 * most one exchange apart. Two request slots, used in turn, therefore hold all that a worker needs
 * to compute any missing reply, and the worker itself holds nothing that matters.
 *
 * A request is in `requests`, or else in `words`, which proto/words.h explains.
 *
 * Most of it is never touched, and takes no memory. */
#pragma once

#include "proto/status.h"
#include "proto/util/inline.h"

#include <assert.h>
#include <stdalign.h>
#include <stddef.h>
#include <string.h>

enum { SBN_SEGMENT_MAGIC = 0x47455342, SBN_SEGMENT_VERSION = 3, SBN_MAX_ARRAYS = 3 };
enum { SBN_NONCE_SIZE = 16, SBN_INCARNATION_SIZE = 32, SBN_TOPOLOGY_MAX = 1536 * 1024 };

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
    uint16_t arrays;
    uint8_t wants_backward; /* in a reply: of any rank */
    uint8_t skips_variance; /* the reply need not have it */
    uint32_t layer_length;
    uint64_t count; /* values a channel */
    double eps;
    char layer[SBN_LAYER_MAX]; /* in requests only, with no terminator */
};

struct sbn_slot {
    uint64_t sequence; /* of the request that it holds */
    struct sbn_header header;
    alignas(128) double payload[SBN_MAX_ARRAYS * SBN_MAX_CHANNELS];
};

/* A header's words are padded to whole lines of 128 bytes. */
enum { SBN_WORD_SLOTS = 3, SBN_HEADER_WORDS = 80 };

/* The worker clears all of it. */
struct sbn_word_slot {
    alignas(128) uint64_t request[2 * SBN_MAX_CHANNELS]; /* writer: the GPU */
    /* Writer: the worker. Each channel's mean and variance, or its two sums over the count. */
    uint64_t reply[2 * SBN_MAX_CHANNELS];
    uint64_t count;
};

struct sbn_slot_use {
    uint64_t sequence; /* 0 if the slot has been cleared since its last reply */
    uint32_t request_words, reply_words;
};

/* Whether a kernel may poll for the reply. It would hold up a peer, or NCCL, on the same GPU. */
enum sbn_gpu_use { SBN_GPU_UNKNOWN, SBN_GPU_EXCLUSIVE, SBN_GPU_SHARED };

struct sbn_identity {
    uint32_t magic;
    uint32_t version;
    uint8_t nonce[SBN_NONCE_SIZE];
};

/* With these, a group that forms again can tell its own segments from those of another run with
 * the same id. */
struct sbn_recovery_record {
    uint32_t is_valid;                         /* the rest is set */
    uint8_t incarnation[SBN_INCARNATION_SIZE]; /* BLAKE2b of all nonces, in rank order */
    uint32_t generation;
    uint32_t topology_size;
    uint32_t is_tcp_only; /* the group does not use the fabric */
};

struct sbn_segment {
    struct sbn_identity identity; /* writer: the rank, before it offers the segment */

    /* Writer: the rank's host, except where a field says GPU. */
    alignas(128) struct {
        /* A GPU reads these 16 bytes in one trip. */
        uint64_t posted;    /* the host or the GPU, never both at once */
        uint32_t abandoned; /* `abandonment` is set: the group has failed for this rank */
        uint32_t sleeps;    /* on `wakeups` */

        uint64_t enqueued; /* the last exchange that is on its way through a stream */
        uint64_t rejected; /* collective calls that ended in a bad argument */
        uint64_t gpu;      /* a digest of the GPU's UUID, or 0 */
        uint32_t captured; /* a CUDA graph may post at any time */

        /* When and where it last began to poll, or SBN_NEVER while it works between a post and its
         * wait. Only hints for the worker's own polling. */
        uint64_t waits_since;
        int32_t cpu;

        uint32_t gpu_numa_node; /* plus one; 0 where it is not known */
        uint32_t gpu_wrote_nan; /* the GPU: one of its exchanges has failed */
        uint64_t gpu_finished;  /* the GPU: the last call that it was asked to signal the end of */
    } rank;

    /* Writer: the worker that holds the file's POSIX lock. */
    alignas(128) struct {
        uint64_t replied;
        uint32_t sleeps; /* until the doorbell rings */
        uint32_t gpu_use;
        struct sbn_slot_use uses[SBN_WORD_SLOTS];
    } worker;

    /* A futex. Whoever wakes the rank adds one: the worker, or another thread of the rank. */
    alignas(128) uint32_t wakeups;

    /* Writer: the daemon, before the rank hears that it has joined. So is `topology`. */
    alignas(128) struct sbn_recovery_record recovery;
    uint16_t node_of_rank[SBN_MAX_RANKS];

    struct sbn_error rejection;   /* writer: the rank; why its last call was rejected */
    struct sbn_error abandonment; /* writer: the rank, once */

    struct sbn_slot requests[2]; /* writer: whoever writes `posted` */
    struct sbn_slot reply;       /* writer: the worker */

    struct {
        alignas(128) uint64_t headers[2][SBN_HEADER_WORDS]; /* writer: the GPU */
        struct sbn_word_slot slots[SBN_WORD_SLOTS];
    } words;

    /* The nodes' names and addresses, for a coordinator that has lost them. No GPU needs it. */
    uint8_t topology[SBN_TOPOLOGY_MAX];
};

static_assert(sizeof(struct sbn_header) == 288, "segment layout");
static_assert(1 + sizeof(struct sbn_header) / 4 <= SBN_HEADER_WORDS, "segment layout");
static_assert(offsetof(struct sbn_segment, rank) == 128, "segment layout");
static_assert(offsetof(struct sbn_segment, worker) == 256, "segment layout");
static_assert(offsetof(struct sbn_segment, recovery) == 512, "segment layout");
static_assert(offsetof(struct sbn_segment, requests) == 37504, "segment layout");
static_assert(sizeof(struct sbn_segment) == 12623232, "segment layout");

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

/* Device numbers differ between processes; UUIDs do not. Never 0. */
static inline uint64_t sbn_gpu_digest(const void *uuid)
{
    uint64_t halves[2];
    memcpy(halves, uuid, sizeof halves);
    uint64_t mixed = halves[0] ^ halves[1];
    return mixed ? mixed : 1;
}

/* The part of a checked header that has to be copied. */
SBN_INLINE size_t sbn_header_size(const struct sbn_header *header)
{
    return offsetof(struct sbn_header, layer) + header->layer_length;
}
