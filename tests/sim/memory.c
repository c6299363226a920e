/* Simulated memory. It is all the host's, so an access from the wrong side goes unnoticed. */
#include "tests/sim/device.h"
#include "tests/sim/stream.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>
#include <utlist.h>

/* As the driver reserves addresses. */
enum { GRANULE = 2 << 20 };

struct region {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    int device;
    char *on_device; /* differs from `start` for registered memory */
    struct region *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;

static struct region *describe(void *start, size_t size, enum cudaMemoryType type)
{
    struct region *region = sim_allocate(sizeof *region);
    *region = (struct region){start, size, type, sim_begin_call_in_context(), start, NULL};
    return region;
}

static void add_region(struct region *region)
{
    pthread_mutex_lock(&lock);
    LL_PREPEND(regions, region);
    pthread_mutex_unlock(&lock);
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

/* Addresses with no memory behind them yet. They are never used again, so a late access faults. */
static struct region *reserve(size_t size, enum cudaMemoryType type)
{
    char *room = mmap(NULL, roundup(size, GRANULE) + 2 * GRANULE, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    SIM_REQUIRE(room != MAP_FAILED);
    return describe(room + (GRANULE - (uintptr_t)room % GRANULE), size, type);
}

/* Exactly that many bytes, for AddressSanitizer to guard, and full of NaNs. */
static void commit(void *reserved)
{
    struct region *region = reserved;
    SIM_REQUIRE(mprotect(region->start, region->size, PROT_READ | PROT_WRITE) == 0);
    memset(region->start, 0xff, region->size);
    ASAN_POISON_MEMORY_REGION(region->start + region->size,
                              roundup(region->size, getpagesize()) - region->size);
    add_region(region);
}

static cudaError_t allocate(void **memory, size_t size, enum cudaMemoryType type)
{
    if (sim_refuse_during_capture())
        return cudaErrorStreamCaptureUnsupported;
    struct region *region = reserve(MAX(size, 1), type);
    *memory = region->start;
    commit(region);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t size)
{
    return allocate(memory, size, cudaMemoryTypeDevice);
}

cudaError_t cudaMallocHost(void **memory, size_t size)
{
    return allocate(memory, size, cudaMemoryTypeHost);
}

/* In a capture the memory comes only with the graph's launch, of which there may be one. */
cudaError_t cudaMallocAsync(void **memory, size_t size, cudaStream_t stream)
{
    enum cudaStreamCaptureStatus status;
    cudaStreamIsCapturing(stream, &status);
    if (status == cudaStreamCaptureStatusNone)
        return cudaMalloc(memory, size);
    struct region *region = reserve(size, cudaMemoryTypeDevice);
    *memory = region->start;
    return cudaLaunchHostFunc(stream, commit, region);
}

/* Like CUDA's, it waits for the whole device. */
cudaError_t cudaFree(void *memory)
{
    cudaError_t result = cudaDeviceSynchronize();
    if (result || !memory)
        return result;
    struct region region = find_region(memory, true);
    if (region.start != memory)
        return cudaErrorInvalidValue;
    SIM_REQUIRE(mmap(memory, region.size, PROT_NONE,
                     MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == memory);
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
    struct region *region = describe(memory, size, cudaMemoryTypeHost);
    region->on_device = alias;
    add_region(region);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *memory)
{
    sim_begin_call_in_context();
    struct region region = find_region(memory, true);
    return region.on_device != region.start && munmap(region.on_device, region.size) == 0
               ? cudaSuccess
               : cudaErrorInvalidValue;
}

cudaError_t cudaHostGetDevicePointer(void **alias, void *memory, unsigned flags)
{
    sim_begin_call_in_context();
    *alias = find_region(memory, false).on_device;
    return *alias ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    int device = sim_begin_call();
    struct region region = find_region(pointer, false);
    *attributes = (struct cudaPointerAttributes){.type = region.type, .device = region.device};
    if (region.type == cudaMemoryTypeHost || (region.type && sim_can_reach(device, region.device)))
        attributes->devicePointer = region.on_device + ((const char *)pointer - region.start);
    return cudaSuccess;
}

/* A copy from or to plain host memory is done when the call returns. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    cudaError_t result = sim_enqueue(
        stream, &(struct sim_node){.kind = SIM_COPY, .to = to, .from = from, .size = size});
    if (result || (find_region(to, false).type && find_region(from, false).type))
        return result;
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind)
{
    cudaMemcpyAsync(to, from, size, kind, NULL);
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream)
{
    return sim_enqueue(
        stream, &(struct sim_node){.kind = SIM_FILL, .to = to, .value = value, .size = size});
}
