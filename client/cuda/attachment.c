#include "client/cuda/attachment.h"

#include "proto/atomic.h"

#include <stdlib.h>

sbn_status sbn_cuda_status(cudaError_t result, const char *action)
{
    if (result == cudaSuccess)
        return SBN_OK;
    return client_fail(SBN_ERR_CUDA, "cannot %s: %s (CUDA error %d)", action,
                       cudaGetErrorString(result), (int)result);
}

sbn_status sbn_locate_stream(cudaStream_t stream, struct sbn_stream_place *place)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    *place = (struct sbn_stream_place){.stream = stream, .thread = pthread_self()};
#if CUDART_VERSION >= 13000
    cudaError_t result =
        cudaStreamGetCaptureInfo(stream, &status, &place->capture, NULL, NULL, NULL, NULL);
#else
    cudaError_t result =
        cudaStreamGetCaptureInfo(stream, &status, &place->capture, NULL, NULL, NULL);
#endif
    place->capturing = status != cudaStreamCaptureStatusNone;
    return sbn_cuda_status(result, "use the CUDA stream");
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

static sbn_status set_up(struct sbn_gpu *gpu, struct sbn_segment *segment)
{
    struct cudaDeviceProp properties;
    if (sbn_cuda_status(cudaGetDeviceProperties(&properties, gpu->device), "query the GPU") ||
        sbn_cuda_status(sbn_cuda_preload(), "load the CUDA kernels") ||
        sbn_cuda_status(cudaHostRegister(segment, offsetof(struct sbn_segment, directory),
                                         cudaHostRegisterPortable | cudaHostRegisterMapped),
                        "register the shared segment with the GPU"))
        return SBN_ERR_CUDA;
    gpu->registered = true;
    gpu->multiprocessors = properties.multiProcessorCount;
    if (sbn_cuda_status(cudaHostGetDevicePointer((void **)&gpu->segment, segment, 0),
                        "map the shared segment into the GPU") ||
        sbn_cuda_status(cudaMalloc((void **)&gpu->workspace, sizeof *gpu->workspace),
                        "allocate the workspace on the GPU") ||
        sbn_cuda_status(clear_workspace(gpu->workspace), "clear the workspace on the GPU") ||
        sbn_cuda_status(cudaEventCreateWithFlags(&gpu->queued.event, cudaEventDisableTiming),
                        "create a CUDA event") ||
        sbn_cuda_status(cudaEventCreateWithFlags(&gpu->captured.event, cudaEventDisableTiming),
                        "create a CUDA event"))
        return SBN_ERR_CUDA;
    sbn_store(&segment->rank.gpu, sbn_gpu_digest(properties.uuid.bytes));
    return SBN_OK;
}

static void tear_down(struct sbn_gpu *gpu, struct sbn_segment *segment)
{
    if (gpu->captured.event)
        cudaEventDestroy(gpu->captured.event);
    if (gpu->queued.event)
        cudaEventDestroy(gpu->queued.event);
    if (gpu->workspace)
        cudaFree(gpu->workspace);
    if (gpu->registered)
        cudaHostUnregister(segment);
    free(gpu);
}

sbn_status sbn_gpu_attach(syncbn_group *group)
{
    int device = 0;
    if (sbn_cuda_status(cudaGetDevice(&device), "use a GPU"))
        return SBN_ERR_CUDA;
    if (group->gpu && group->gpu->device != device)
        return client_fail(SBN_ERR_ARGUMENT,
                           "the group is bound to CUDA device %d, but the current device is %d",
                           group->gpu->device, device);
    if (group->gpu)
        return SBN_OK;

    struct sbn_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return client_fail(SBN_ERR_SYSTEM, "out of memory for a group's CUDA state");
    gpu->device = device;
    sbn_status status = set_up(gpu, group->segment);
    if (status)
        tear_down(gpu, group->segment);
    else
        group->gpu = gpu;
    return status;
}

/* Returns the device to go back to. */
static int switch_device(int device)
{
    int before = device;
    cudaGetDevice(&before);
    if (before != device)
        cudaSetDevice(device);
    return before;
}

sbn_status sbn_gpu_drain(syncbn_group *group)
{
    struct sbn_gpu *gpu = group->gpu;
    if (!gpu || (!gpu->queued.set && !gpu->captured.set))
        return SBN_OK;
    int before = switch_device(gpu->device);
    /* A graph may have been launched on any stream. */
    cudaError_t result =
        gpu->captured.set ? cudaDeviceSynchronize() : cudaEventSynchronize(gpu->queued.event);
    switch_device(before);
    if (sbn_cuda_status(result, "wait for the group's CUDA work"))
        return sbn_group_break(group);
    gpu->queued.set = false;
    return SBN_OK;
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
    if (!group->gpu)
        return;
    sbn_gpu_drain(group);
    int before = switch_device(group->gpu->device);
    tear_down(group->gpu, group->segment);
    group->gpu = NULL;
    switch_device(before);
}
