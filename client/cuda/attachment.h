/* What a group holds on its GPU. */
#pragma once

#include "client/gpu.h"
#include "kernels/cuda/launch.h"

/* Where a call went. A capture is a world of its own, with an order of its own. */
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
    cudaEvent_t event;
};

struct sbn_gpu {
    int device;
    int multiprocessors;
    bool registered;
    struct sbn_segment *segment; /* as the device sees it */
    struct sbn_cuda_workspace *workspace;
    struct sbn_stream_mark queued, captured;
};

/* Turns a runtime error into this thread's failure. `action` completes "cannot ...". */
sbn_status sbn_cuda_status(cudaError_t result, const char *action);

sbn_status sbn_locate_stream(cudaStream_t stream, struct sbn_stream_place *place);
