#include "client/cuda/pointers.h"

#include "client/cuda/ordering.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The driver gives a device its addresses in granules of 2 MiB, and allocators keep them. So the
 * runtime is asked about a granule once, and not about a dozen arrays in every call. */
enum { GRANULE_BITS = 21, REMEMBERED = 16384 };
static uint64_t own_granules[REMEMBERED];

/* A wait of no time for a word touches it as the kernel would, with an error for a fault. */
static bool host_can_read(const void *data)
{
    const char *word = (const char *)data - (uintptr_t)data % sizeof(uint32_t);
    return syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){0}, NULL, 0) == 0 ||
           errno != EFAULT;
}

static sbn_status check_unknown_to_cuda(const void *data, const char *name, int device,
                                        cudaStream_t stream)
{
    if (host_can_read(data)) {
        int reaches_the_host = 0;
        cudaDeviceGetAttribute(&reaches_the_host, cudaDevAttrPageableMemoryAccess, device);
        return reaches_the_host
                   ? SBN_OK
                   : client_fail(SBN_ERR_ARGUMENT,
                                 "the batch is on CUDA, but %s is in plain host memory", name);
    }
    /* What cudaMallocAsync gives in a capture is mapped only when the graph runs. */
    struct sbn_stream_place place;
    if (sbn_locate_stream(stream, &place))
        return SBN_ERR_CUDA;
    return place.capturing ? SBN_OK
                           : client_fail(SBN_ERR_ARGUMENT,
                                         "%s points to no memory; it may have been freed", name);
}

static sbn_status check_pointer(const void *data, const char *name, int device, cudaStream_t stream)
{
    uint64_t granule = (uintptr_t)data >> GRANULE_BITS,
             key = granule << GRANULE_BITS | (device + 1);
    uint64_t *remembered = &own_granules[granule % REMEMBERED];
    if (!data || __atomic_load_n(remembered, __ATOMIC_RELAXED) == key)
        return SBN_OK;
    struct cudaPointerAttributes memory;
    if (sbn_cuda_status(cudaPointerGetAttributes(&memory, data), "use a GPU"))
        return SBN_ERR_CUDA;
    if (memory.type == cudaMemoryTypeUnregistered)
        return check_unknown_to_cuda(data, name, device, stream);
    if (memory.type == cudaMemoryTypeDevice && memory.device == device)
        __atomic_store_n(remembered, key, __ATOMIC_RELAXED);
    else if (memory.type == cudaMemoryTypeDevice && !memory.devicePointer)
        return client_fail(SBN_ERR_ARGUMENT,
                           "%s is on CUDA device %d, which the current device, %d, cannot reach",
                           name, memory.device, device);
    else if (memory.devicePointer && memory.devicePointer != data)
        return client_fail(SBN_ERR_ARGUMENT,
                           "the GPU sees %s at another address; pass the one that "
                           "cudaHostGetDevicePointer gives",
                           name);
    return SBN_OK;
}

sbn_status sbn_check_pointers(const struct sbn_layer *layer, int device, cudaStream_t stream)
{
    const struct sbn_view *views = layer->tensors.views;
    bool forward = !layer->backward, uses_running = forward || !layer->training;
    const struct {
        const char *name;
        const void *data;
    } arrays[] = {
        {"x", views[SBN_X].data},
        {forward ? "residual" : "grad_y", views[SBN_ADDEND].data},
        {layer->gate_is_output ? "y" : "residual", views[SBN_GATE].data},
        {"other_grad_y", views[SBN_FORK].data},
        {forward ? "y" : "grad_x", views[SBN_RESULT].data},
        {"grad_residual", views[SBN_GATED].data},
        {"saved", layer->saved},
        {"weight", layer->weight},
        {"bias", forward || sbn_recomputes(layer) ? layer->bias : NULL},
        {"the mask", layer->tensors.mask.data},
        {"valid", layer->saved_valid},
        {"parameters", layer->saved_parameters},
        {"coefficients", layer->coefficients},
        {"the earlier running_mean", layer->earlier.mean},
        {"the earlier running_var", layer->earlier.variance},
        {"the earlier num_batches_tracked", layer->earlier.batches},
        {"grad_weight", layer->grad_weight},
        {"grad_bias", layer->grad_bias},
        {"running_mean", uses_running ? layer->running_mean : NULL},
        {"running_var", uses_running ? layer->running_variance : NULL},
        {"num_batches_tracked", forward && layer->training ? layer->batches : NULL},
    };
    sbn_status status = SBN_OK;
    for (size_t i = 0; !status && i < sizeof arrays / sizeof *arrays; i++)
        status = check_pointer(arrays[i].data, arrays[i].name, device, stream);
    return status;
}
