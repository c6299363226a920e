/* Where the batch-norm layer runs: on a GPU if there is one. Its memory is then pinned host memory,
 * which both sides can reach, so that the example's linear layers can stay plain C. */
#pragma once

#include <stdlib.h>
#include <syncbn/syncbn.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static inline syncbn_device choose_device(int rank)
{
#ifdef WITH_CUDA
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0 &&
        cudaSetDevice(rank % gpus) == cudaSuccess)
        return SYNCBN_CUDA;
#endif
    return SYNCBN_HOST;
}

/* Returns NULL on failure. */
static inline void *allocate_on(syncbn_device device, size_t size)
{
#ifdef WITH_CUDA
    void *memory = NULL;
    if (device == SYNCBN_CUDA)
        return cudaMallocHost(&memory, size) == cudaSuccess ? memory : NULL;
#endif
    return malloc(size);
}

static inline void free_on(syncbn_device device, void *memory)
{
#ifdef WITH_CUDA
    if (device == SYNCBN_CUDA) {
        cudaFreeHost(memory);
        return;
    }
#endif
    free(memory);
}

/* Before the host reads what the layer wrote. */
static inline void wait_for(syncbn_device device)
{
#ifdef WITH_CUDA
    if (device == SYNCBN_CUDA)
        cudaStreamSynchronize(NULL);
#endif
}
