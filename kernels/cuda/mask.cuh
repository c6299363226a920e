// What a forward reduction needs of a mask as a whole: the number of valid positions, and some
// of them as probes. A small kernel before it finds both, so that the host never reads the mask.
#pragma once

#include "kernels/cuda/batches.cuh"
#include "kernels/cuda/call.h"
#include "kernels/cuda/tickets.cuh"

__device__ inline uint64_t count_valid(const sbn_layer &layer)
{
    return layer.saved_valid ? (uint64_t)*layer.saved_valid : layer.tensors.count;
}

enum { kPositionsInFlight = 16 };

__device__ inline sbn_cuda_tally combined(sbn_cuda_tally own, const sbn_cuda_tally &other)
{
    own.count += other.count;
    for_each_lane<SBN_PROBES>([&](int probe) {
        if (other.nearness[probe] > own.nearness[probe])
            own.nearness[probe] = other.nearness[probe];
    });
    return own;
}

template <typename IsValid>
__device__ inline sbn_cuda_tally tally_own_positions(int64_t count, IsValid is_valid)
{
    const int64_t step = (int64_t)gridDim.x * blockDim.x;
    sbn_cuda_tally own = {};
    for (int64_t first = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; first < count;
         first += kPositionsInFlight * step) {
        uint8_t bytes[kPositionsInFlight];
        for_each_lane<kPositionsInFlight>(
            [&](int i) { bytes[i] = first + i * step < count ? is_valid(first + i * step) : 0; });
        for_each_lane<kPositionsInFlight>([&](int i) {
            sbn_cuda_tally one = {1, {}};
            for_each_lane<SBN_PROBES>([&](int probe) {
                const int64_t way = first + i * step - sbn_probe_position(count, probe);
                one.nearness[probe] = way < 0 ? -way : count - way;
            });
            if (bytes[i])
                own = combined(own, one);
        });
    }
    return own;
}

// For the whole block. Every thread gets the result.
__device__ inline sbn_cuda_tally combine_threads(sbn_cuda_tally own)
{
    constexpr int kWarps = SBN_CUDA_THREADS / SBN_CUDA_WARP;
    __shared__ sbn_cuda_tally warps[kWarps];
    for (int distance = SBN_CUDA_WARP / 2; distance > 0; distance /= 2) {
        sbn_cuda_tally other = {__shfl_xor_sync(~0U, own.count, distance), {}};
        for_each_lane<SBN_PROBES>([&](int probe) {
            other.nearness[probe] = __shfl_xor_sync(~0U, own.nearness[probe], distance);
        });
        own = combined(own, other);
    }
    if (threadIdx.x % SBN_CUDA_WARP == 0)
        warps[threadIdx.x / SBN_CUDA_WARP] = own;
    __syncthreads();
    sbn_cuda_tally all = {};
    for_each_lane<kWarps>([&](int warp) { all = combined(all, warps[warp]); });
    return all;
}

// It has at most as many blocks as threads.
static __global__ void __launch_bounds__(SBN_CUDA_THREADS, SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR)
    count_kernel(const __grid_constant__ sbn_cuda_call call)
{
    const sbn_tensors &tensors = call.layer.tensors;
    sbn_cuda_workspace *workspace = call.workspace;
    const int64_t count = tensors.count;
    auto *bytes = static_cast<const uint8_t *>(tensors.mask.data);
    wait_for_earlier_kernel();
    let_next_kernel_start();
    sbn_cuda_tally tally = combine_threads(
        sbn_has_dense_mask(&tensors)
            ? tally_own_positions(count, [&](int64_t at) { return bytes[at]; })
            : tally_own_positions(count, [&](int64_t at) { return sbn_is_valid(&tensors, at); }));
    if (gridDim.x > 1) {
        if (threadIdx.x == 0)
            workspace->tallies[blockIdx.x] = tally;
        if (!comes_last(&workspace->call_tickets, (int)gridDim.x))
            return;
        tally = combine_threads(threadIdx.x < gridDim.x ? workspace->tallies[threadIdx.x]
                                                        : sbn_cuda_tally{});
    }
    if (threadIdx.x == 0)
        *call.layer.saved_valid = (double)tally.count;
    for_each_lane<SBN_PROBES>([&](int probe) {
        // A warp for each, so that their divisions overlap.
        if (threadIdx.x != 32U * (probe + 1))
            return;
        const int64_t position = sbn_probe_position(count, probe) - tally.nearness[probe];
        workspace->probes.offsets[probe] =
            sbn_offset(&tensors, SBN_X, position < 0 ? position + count : position);
    });
}
