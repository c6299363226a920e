#include "tests/sim/device.h"

#include <assert.h>
#include <unistd.h>

static_assert(sizeof(struct cudaDeviceProp) == 1008, "CUDA 13's layout");

__thread int sim_context = SIM_NO_CONTEXT;
unsigned long sim_calls;

static bool contexts[SIM_MAX_DEVICES], peers[SIM_MAX_DEVICES][SIM_MAX_DEVICES];

static int setting(const char *variable, int otherwise)
{
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

/* CUDA does not survive a fork. */
static void start_driver(void)
{
    static pid_t started_by;
    SIM_REQUIRE(!started_by || started_by == getpid());
    started_by = getpid();
}

int sim_begin_call(void)
{
    __atomic_fetch_add(&sim_calls, 1, __ATOMIC_RELAXED);
    return sim_context == SIM_NO_CONTEXT ? 0 : sim_context;
}

int sim_begin_call_in_context(void)
{
    if (sim_context == SIM_NO_CONTEXT)
        sim_make_context(sim_context = 0);
    return sim_begin_call();
}

void sim_make_context(int device)
{
    start_driver();
    SIM_REQUIRE(contexts[device] || setting("CUDA_SIM_ONLY_DEVICE", device) == device);
    contexts[device] = true;
}

bool sim_has_context(int device)
{
    return contexts[device];
}

bool sim_can_reach(int device, int owner)
{
    return device == owner || peers[device][owner];
}

const char *cudaGetErrorString(cudaError_t error)
{
    if (error == cudaErrorNoDevice)
        return "no device in the simulator";
    return error == cudaSuccess ? "no error" : "the simulator refused the call";
}

static cudaError_t start_runtime(void)
{
    start_driver();
    if (sim_is_set_to("CUDA_SIM", "old-driver"))
        return cudaErrorInsufficientDriver;
    return sim_is_set_to("CUDA_SIM", "no-gpu") ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = sim_is_set_to("CUDA_SIM", "old-driver") ? 12040 : CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = setting("CUDA_SIM_DEVICES", SIM_MAX_DEVICES);
    return start_runtime();
}

cudaError_t cudaGetDevice(int *device)
{
    *device = sim_begin_call();
    return sim_context == SIM_NO_CONTEXT ? start_runtime() : cudaSuccess;
}

/* Since CUDA 12 this makes the context at once. */
cudaError_t cudaSetDevice(int device)
{
    sim_begin_call();
    if (device < 0 || device >= setting("CUDA_SIM_DEVICES", SIM_MAX_DEVICES))
        return cudaErrorInvalidDevice;
    sim_make_context(sim_context = device);
    return cudaSuccess;
}

static int attribute_of_devices(enum cudaDeviceAttr attribute)
{
    enum { EXCLUSIVE_PROCESS = 3 };
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
        return setting("CUDA_SIM_MULTIPROCESSORS", 4);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        return 227 * 1024;
    case cudaDevAttrComputeMode:
        return sim_is_set_to("CUDA_SIM", "exclusive") ? EXCLUSIVE_PROCESS : 0;
    case cudaDevAttrPageableMemoryAccess:
        return sim_is_set_to("CUDA_SIM", "pageable");
    case cudaDevAttrMpsEnabled:
        /* A process joins MPS if it finds the control daemon's folder. */
        return sim_is_set_to("CUDA_SIM", "mps") ||
               sim_is_set_to("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps");
    case cudaDevAttrHostNumaId:
        return setting("CUDA_SIM_NUMA_NODE", -1);
    default:
        return 0;
    }
}

int sim_count_free_multiprocessors(void)
{
    int all = attribute_of_devices(cudaDevAttrMultiProcessorCount);
    return setting("CUDA_SIM_FREE", all < 8 ? all : 8);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    sim_begin_call();
    *value = attribute_of_devices(attribute);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    char family = sim_is_set_to("CUDA_SIM", "other-gpus") ? 2 : 1;
    *properties = (struct cudaDeviceProp){
        .name = "simulator",
        .uuid = {{family, (char)device}},
        .totalGlobalMem = (size_t)1 << 34,
        .warpSize = SIM_WARP,
        .major = 9,
        .multiProcessorCount = attribute_of_devices(cudaDevAttrMultiProcessorCount),
        .l2CacheSize = setting("CUDA_SIM_CACHE_BYTES", 256 * 1024)};
    return start_runtime();
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer)
{
    *can = device != peer;
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags)
{
    peers[sim_begin_call_in_context()][peer] = true;
    return cudaSuccess;
}
