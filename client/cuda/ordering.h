/* The order of a group's calls among streams and graphs. One call at a time may use the workspace
 * and the segment, and the host must be able to wait for these calls and for nothing else.
 *
 * A call's end is marked by an event, or by a signal that its kernel stores in the segment. The
 * signal costs the host nothing, but only a call of one launch, outside a capture, can give it. */
#pragma once

#include "client/cuda/status.h"
#include "proto/segment.h"

#include <pthread.h>
#include <stdbool.h>

/* Where a call went. Each capture has an order of its own. */
struct sbn_stream_place {
    cudaStream_t stream;
    pthread_t thread; /* the per-thread default stream has one handle for every thread */
    bool capturing;
    unsigned long long capture;
};

/* The end of the group's latest call, which the next must follow if it goes to another stream. */
struct sbn_stream_mark {
    bool set;
    struct sbn_stream_place place;
    uint64_t signal; /* or 0, if the call has recorded `event` */
    cudaEvent_t event;
};

struct sbn_ordering {
    struct sbn_stream_mark queued, captured;
    const struct sbn_segment *on_host, *on_device;
    uint64_t signals; /* given out so far */

    /* A replay may go to any stream, with no word to the library. So each graph has one node that
     * records this event, after the group's last kernel there. */
    cudaEvent_t replayed;
    cudaGraphNode_t record_node, last_kernel; /* of the latest capture */
};

sbn_status sbn_locate_stream(cudaStream_t stream, struct sbn_stream_place *place);

/* The rest needs the group's context to be current. `ordering` starts as zeros, and is destroyed
 * even if this fails. */
sbn_status sbn_ordering_create(struct sbn_ordering *ordering, const struct sbn_segment *on_host,
                               const struct sbn_segment *on_device);
void sbn_ordering_destroy(struct sbn_ordering *ordering);

/* The signal for the next call's kernel, or 0 if it cannot give one. */
uint64_t sbn_ordering_next_signal(struct sbn_ordering *ordering,
                                  const struct sbn_stream_place *place);

/* Before a call's first kernel, and after its last. `signal` is the one that it gives, or 0. */
sbn_status sbn_ordering_begin_call(struct sbn_ordering *ordering,
                                   const struct sbn_stream_place *place);
sbn_status sbn_ordering_end_call(struct sbn_ordering *ordering,
                                 const struct sbn_stream_place *place, uint64_t signal);

/* Whether calls or replays are still queued or running. It does not wait, or spoil a capture. */
sbn_status sbn_ordering_query(struct sbn_ordering *ordering, bool *busy);
