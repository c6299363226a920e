#include "tests/cuda/hold.h"

#include "kernels/cuda/ptx.cuh"

#include <cuda_runtime.h>

struct Hold {
    const uint64_t *release;
    uint64_t longest_ns;
    uint64_t *started;
};

static __global__ void hold_kernel(Hold hold)
{
    if (hold.started)
        store_release_system(&hold.started[blockIdx.x], 1);
    uint64_t started = device_nanoseconds();
    while (!load_acquire_system(hold.release) && device_nanoseconds() - started < hold.longest_ns) {
    }
}

cudaError_t hold_stream(const uint64_t *release, uint64_t longest_ns, cudaStream_t stream)
{
    const cudaLaunchConfig_t config = {dim3(1), dim3(1), 0, stream, nullptr, 0};
    return cudaLaunchKernelEx(&config, hold_kernel, Hold{release, longest_ns, nullptr});
}

// With all of a multiprocessor's shared memory, a block leaves no room for one of the library's.
cudaError_t hold_multiprocessors(int blocks, uint64_t *started, const uint64_t *release,
                                 cudaStream_t stream)
{
    constexpr uint64_t kLongestNs = 100'000'000'000;
    int device = 0, bytes = 0;
    cudaError_t result = cudaGetDevice(&device);
    if (result == cudaSuccess)
        result = cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    if (result == cudaSuccess)
        result =
            cudaFuncSetAttribute(hold_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    const cudaLaunchConfig_t config = {dim3(blocks), dim3(1), (size_t)bytes, stream, nullptr, 0};
    return result != cudaSuccess
               ? result
               : cudaLaunchKernelEx(&config, hold_kernel, Hold{release, kLongestNs, started});
}
