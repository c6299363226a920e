#include "client/cuda/attachment.h"

#include "client/environment.h"
#include "proto/util/atomic.h"

#include <stdlib.h>

int sbn_gpu_cuda_version(void)
{
    return CUDART_VERSION;
}

/* On a stream of its own, so as not to wait for what the application has queued. */
static cudaError_t clear_workspace(struct sbn_cuda_workspace *workspace)
{
    cudaStream_t stream;
    cudaError_t result = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    if (result != cudaSuccess)
        return result;
    result = cudaMemsetAsync(workspace, 0, sizeof *workspace, stream);
    if (result == cudaSuccess)
        result = cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
    return result;
}

/* Runtimes and drivers before 12.2 do not know, and the headers of those have no name for it. */
static uint32_t numa_node_plus_one(int device)
{
    enum { HOST_NUMA_ID = 134 };
    int node = -1;
    return cudaDeviceGetAttribute(&node, (enum cudaDeviceAttr)HOST_NUMA_ID, device) == cudaSuccess
               ? (uint32_t)(node + 1)
               : 0;
}

static sbn_status set_up(struct sbn_gpu *gpu, struct sbn_segment *segment)
{
    struct cudaDeviceProp properties;
    size_t shared = gpu->uses_words ? offsetof(struct sbn_segment, topology)
                                    : offsetof(struct sbn_segment, words);
    if (sbn_cuda_status(cudaGetDeviceProperties(&properties, gpu->device), "query the GPU") ||
        sbn_cuda_driver_load(&gpu->driver, sbn_thread_error()) ||
        sbn_cuda_status(sbn_cuda_preload(gpu->uses_words, &gpu->overlaps),
                        "load the CUDA kernels") ||
        sbn_cuda_status(
            cudaHostRegister(segment, shared, cudaHostRegisterPortable | cudaHostRegisterMapped),
            "register the shared segment with the GPU"))
        return SBN_ERR_CUDA;
    gpu->registered = true;
    gpu->multiprocessors = properties.multiProcessorCount;
    gpu->cache_bytes = properties.l2CacheSize;
    if (sbn_cuda_status(cudaHostGetDevicePointer((void **)&gpu->segment, segment, 0),
                        "map the shared segment into the GPU") ||
        sbn_cuda_status(cudaMalloc((void **)&gpu->workspace, sizeof *gpu->workspace),
                        "allocate the workspace on the GPU") ||
        sbn_cuda_status(clear_workspace(gpu->workspace), "clear the workspace on the GPU") ||
        sbn_ordering_create(&gpu->ordering, segment, gpu->segment) ||
        sbn_cuda_driver_check(&gpu->driver, gpu->driver.get_context(&gpu->context),
                              "find the CUDA context", sbn_thread_error()))
        return SBN_ERR_CUDA;
    sbn_store_release(&segment->rank.gpu_numa_node, numa_node_plus_one(gpu->device));
    sbn_store_release(&segment->rank.gpu, sbn_gpu_digest(properties.uuid.bytes));
    return SBN_OK;
}

static void tear_down(struct sbn_gpu *gpu, struct sbn_segment *segment)
{
    sbn_ordering_destroy(&gpu->ordering);
    if (gpu->workspace)
        cudaFree(gpu->workspace);
    if (gpu->registered)
        cudaHostUnregister(segment);
}

sbn_status sbn_gpu_attach_to(syncbn_group *group, int device)
{
    if (group->gpu && group->gpu->device != device)
        return client_fail(SBN_ERR_ARGUMENT,
                           "the group is bound to CUDA device %d, but the current device is %d",
                           group->gpu->device, device);
    if (group->gpu)
        return SBN_OK;

    bool uses_words;
    if (sbn_choose_cuda_exchange(&uses_words))
        return SBN_ERR_ARGUMENT;
    struct sbn_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return client_fail(SBN_ERR_SYSTEM, "out of memory for a group's CUDA state");
    gpu->device = device;
    gpu->uses_words = uses_words;
    if (set_up(gpu, group->segment)) {
        tear_down(gpu, group->segment);
        free(gpu);
        return SBN_ERR_CUDA;
    }
    group->gpu = gpu;
    return SBN_OK;
}

sbn_status sbn_gpu_attach(syncbn_group *group)
{
    int device = 0;
    if (sbn_cuda_status(cudaGetDevice(&device), "use a GPU"))
        return SBN_ERR_CUDA;
    return sbn_gpu_attach_to(group, device);
}

/* Returns the context to go back to, which may be none. Going back by the device's number would
 * make a context on device 0, which is what a thread without one reports. */
static void *switch_context(const struct sbn_gpu *gpu, void *context)
{
    void *before = NULL;
    gpu->driver.get_context(&before);
    if (before != context)
        gpu->driver.set_context(context);
    return before;
}

sbn_status sbn_gpu_query(syncbn_group *group, bool *busy)
{
    struct sbn_gpu *gpu = group->gpu;
    *busy = false;
    if (!gpu)
        return SBN_OK;
    void *before = switch_context(gpu, gpu->context);
    sbn_status status = sbn_ordering_query(&gpu->ordering, busy);
    switch_context(gpu, before);
    return status;
}

sbn_status sbn_gpu_copy(void *to, const void *from, size_t size)
{
    /* The caller's streams need not be ordered with the default one. */
    cudaError_t result = cudaDeviceSynchronize();
    if (result == cudaSuccess)
        result = cudaMemcpy(to, from, size, cudaMemcpyDefault);
    if (result == cudaSuccess)
        result = cudaDeviceSynchronize();
    return sbn_cuda_status(result, "copy the running statistics");
}

void sbn_gpu_release(syncbn_group *group)
{
    struct sbn_gpu *gpu = group->gpu;
    if (!gpu)
        return;
    void *before = switch_context(gpu, gpu->context);
    tear_down(gpu, group->segment);
    switch_context(gpu, before);
    free(gpu);
    group->gpu = NULL;
}
