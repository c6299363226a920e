// What nvcc gives a .cu file, for a C++ compiler that builds it for the simulator.
#pragma once

#include "proto/util/clock.h"
#include "tests/sim/kernel.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __grid_constant__
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
// Each block that has started is on a thread of its own.
#define __shared__ static thread_local

// With the GPU's alignment, so that a load that would fault there is caught here.
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(16) double2 {
    double x, y;
};

struct dim3 {
    unsigned x;
    explicit dim3(unsigned size) : x(size) {}
};

template <typename To, typename From>
inline To sim_reinterpret(From from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

#define __uint_as_float sim_reinterpret<float, unsigned>
#define __float_as_uint sim_reinterpret<unsigned, float>
#define __longlong_as_double sim_reinterpret<double, long long>
#define __double_as_longlong sim_reinterpret<long long, double>
#define __syncthreads() ((void)sim_barrier(false))
#define __syncthreads_or sim_barrier
#define __threadfence_system() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define atomicAdd(address, value) __atomic_fetch_add(address, value, __ATOMIC_RELAXED)
#define atomicOr(address, value) __atomic_fetch_or(address, value, __ATOMIC_RELAXED)
#define __ldcg(address) (*(address))
#define __ldcs(address) (*(address))
#define __saturatef(a) fminf(fmaxf(a, 0), 1)

inline int min(int a, int b)
{
    return a < b ? a : b;
}
inline int max(int a, int b)
{
    return a > b ? a : b;
}

template <typename T>
inline T __shfl_xor_sync(unsigned mask, T value, int distance)
{
    assert(mask == ~0U);
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = sim_shuffle(bits, threadIdx.x ^ distance);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <typename Parameter>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, void (*)(Parameter))
{
    *attributes = {};
    return sim_load_kernel();
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };

template <typename Parameter>
cudaError_t cudaFuncSetAttribute(void (*)(Parameter), cudaFuncAttribute, int)
{
    return sim_load_kernel();
}

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 6 };

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

// A kernel starts when the one before it has ended, whatever its attributes allow.
template <typename Parameter>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*function)(Parameter),
                               Parameter argument)
{
    static_assert(sizeof(Parameter) <= SIM_MAX_PARAMETER_BYTES);
    auto invoke = [](void (*erased)(), const void *parameter) {
        reinterpret_cast<decltype(function)>(erased)(*static_cast<const Parameter *>(parameter));
    };
    sim_kernel kernel = {reinterpret_cast<void (*)()>(function), invoke, config->gridDim.x,
                         config->blockDim.x, config->dynamicSmemBytes > 0};
    return sim_launch(&kernel, &argument, sizeof argument, config->stream);
}
