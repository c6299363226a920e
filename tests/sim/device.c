/* Simulated devices and their memory. SIM_MULTIPROCESSORS sets how large a device claims to be. */
#include "tests/sim/stream.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <utlist.h>

enum { DEVICES = 8, ALIGNMENT = 256 };

struct region {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    void *alias; /* of registered memory */
    struct region *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;
static __thread int current_device;

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaSuccess ? "no error" : "the simulator refused the call";
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    if (device < 0 || device >= DEVICES)
        return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    const char *chosen = getenv("SIM_MULTIPROCESSORS");
    *value = chosen ? (int)strtol(chosen, NULL, 10) : 4;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    *properties = (struct cudaDeviceProp){
        .name = "simulator", .uuid = {{1, (char)device}}, .l2CacheSize = 65536};
    return cudaDeviceGetAttribute(&properties->multiProcessorCount, cudaDevAttrMultiProcessorCount,
                                  device);
}

static cudaError_t add_region(struct region model)
{
    struct region *region = malloc(sizeof *region);
    if (!region)
        return cudaErrorMemoryAllocation;
    *region = model;
    pthread_mutex_lock(&lock);
    LL_PREPEND(regions, region);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

/* A copy, whose type is "unregistered" if there is no such region. */
static struct region find_region(const void *pointer, bool remove)
{
    pthread_mutex_lock(&lock);
    struct region *region = regions;
    while (region && (uintptr_t)pointer - (uintptr_t)region->start >= region->size)
        region = region->next;
    struct region found = region ? *region : (struct region){0};
    if (region && remove) {
        LL_DELETE(regions, region);
        free(region);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

/* Exactly `size` bytes, for AddressSanitizer to guard, and full of NaNs. */
static cudaError_t allocate(void **memory, size_t size, enum cudaMemoryType type)
{
    if (sim_refuse_during_capture())
        return cudaErrorStreamCaptureUnsupported;
    if (posix_memalign(memory, ALIGNMENT, size) != 0)
        return cudaErrorMemoryAllocation;
    memset(*memory, 0xff, size);
    return add_region((struct region){.start = *memory, .size = size, .type = type});
}

cudaError_t cudaMalloc(void **memory, size_t size)
{
    return allocate(memory, size, cudaMemoryTypeDevice);
}

cudaError_t cudaMallocHost(void **memory, size_t size)
{
    return allocate(memory, size, cudaMemoryTypeHost);
}

/* CUDA's may wait for running kernels, but does not promise to. This one does not. */
cudaError_t cudaFree(void *memory)
{
    if (find_region(memory, true).start != memory)
        return cudaErrorInvalidValue;
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory)
{
    return cudaFree(memory);
}

/* The device sees the memory at an address of its own, which is gone once it is unregistered. */
cudaError_t cudaHostRegister(void *memory, size_t size, unsigned flags)
{
    if (sim_refuse_during_capture())
        return cudaErrorStreamCaptureUnsupported;
    void *alias = mremap(memory, 0, size, MREMAP_MAYMOVE);
    if (alias == MAP_FAILED)
        return cudaErrorInvalidValue;
    return add_region(
        (struct region){.start = memory, .size = size, .type = cudaMemoryTypeHost, .alias = alias});
}

cudaError_t cudaHostUnregister(void *memory)
{
    struct region region = find_region(memory, true);
    return region.alias && munmap(region.alias, region.size) == 0 ? cudaSuccess
                                                                  : cudaErrorInvalidValue;
}

cudaError_t cudaHostGetDevicePointer(void **alias, void *memory, unsigned flags)
{
    *alias = find_region(memory, false).alias;
    return *alias ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    attributes->type = find_region(pointer, false).type;
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind)
{
    cudaMemcpyAsync(to, from, size, kind, NULL);
    return cudaStreamSynchronize(NULL);
}
