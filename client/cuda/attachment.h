/* What a group holds on its GPU. */
#pragma once

#include "client/cuda/ordering.h"
#include "client/gpu.h"
#include "kernels/cuda/launch.h"
#include "proto/cuda_driver.h"

struct sbn_gpu {
    int device;
    int multiprocessors;
    int cache_bytes;
    bool overlaps;
    bool uses_words; /* and not the fenced exchange */
    struct sbn_cuda_driver driver;
    void *context;
    bool registered;
    struct sbn_segment *segment; /* as the device sees it */
    struct sbn_cuda_workspace *workspace;
    struct sbn_ordering ordering;
    unsigned long long capture_of_post; /* of the latest first half, plus one, or 0 */
};

/* As sbn_gpu_attach, for a caller that knows the current device. */
sbn_status sbn_gpu_attach_to(syncbn_group *group, int device);
