#include "proto/atomic.h"
#include "tests/stand_in/stand_in.h"

#include <stdint.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { GPUS = 2, NO_DEVICE = 100, NO_CONTEXT = 201, NOT_READY = 600, EXCLUSIVE_PROCESS = 3 };

/* In a program that has the simulator, the two are one GPU. */
__attribute__((weak)) int cudaMallocHost(void **memory, size_t size);
__attribute__((weak)) int cudaFree(void *memory);

static bool started;
static int contexts[GPUS], *current;
static char *pinned;
static size_t pinned_size;

bool stand_in_is_pinned(const void *memory, size_t size)
{
    return pinned && (const char *)memory >= pinned &&
           (const char *)memory + size <= pinned + pinned_size;
}

bool stand_in_has_context(void)
{
    return current;
}

int cuInit(unsigned flags)
{
    started = !is_set_to("CUDA_STAND_IN", "no-gpu");
    return started ? 0 : NO_DEVICE;
}

int cuGetErrorString(int result, const char **text)
{
    *text = result == NO_DEVICE ? "no device in the stand-in" : "an error in the stand-in";
    return 0;
}

int cuDeviceGetCount(int *count)
{
    REQUIRE(started);
    *count = GPUS;
    return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
    REQUIRE(started && ordinal < GPUS);
    *device = ordinal;
    return 0;
}

/* As the simulator has them. */
int cuDeviceGetUuid_v2(uint8_t *uuid, int device)
{
    memset(uuid, 0, 16);
    uuid[0] = is_set_to("CUDA_STAND_IN", "other-gpus") ? 2 : 1;
    uuid[1] = (uint8_t)device;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    REQUIRE(attribute == 20);
    *value = is_set_to("CUDA_STAND_IN", "exclusive") ? EXCLUSIVE_PROCESS : 0;
    return 0;
}

int cuCtxGetDevice(int *device)
{
    *device = current ? (int)(current - contexts) : -1;
    return current ? 0 : NO_CONTEXT;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    REQUIRE(!is_set_to("CUDA_STAND_IN", "exclusive"));
    *context = &contexts[device];
    return 0;
}

int cuCtxSetCurrent(void *context)
{
    current = context;
    return 0;
}

int cuMemHostAlloc(void **memory, size_t size, unsigned flags)
{
    REQUIRE(current && !pinned && (flags & 2));
    if (cudaMallocHost)
        return cudaMallocHost(memory, size);
    *memory = pinned = malloc(size);
    pinned_size = size;
    return 0;
}

int cuMemFreeHost(void *memory)
{
    if (cudaFree)
        return cudaFree(memory);
    REQUIRE(memory == pinned);
    free(pinned);
    pinned = NULL;
    return 0;
}

int cuStreamCreate(void **stream, unsigned flags)
{
    static struct stand_in_stream only;
    REQUIRE(current);
    *stream = &only;
    fprintf(stderr, "the stand-in has a stream on GPU %d\n", (int)(current - contexts));
    return 0;
}

int cuStreamQuery(void *stream)
{
    return sbn_load(&((struct stand_in_stream *)stream)->busy) ? NOT_READY : 0;
}
