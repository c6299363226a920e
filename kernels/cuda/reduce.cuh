// The reducing kernel: threads, then blocks, then splits, each added in a fixed order, and then the
// exchange. Which block finishes last changes who does the work, never the result.
#pragma once

#include "kernels/cuda/accumulate.cuh"
#include "kernels/cuda/exchange.cuh"

// For the whole block. Adds get(member, channel) over the members, and calls put(channel, total).
template <typename Get, typename Put>
__device__ inline void add_members(int channels, int members, Get get, Put put)
{
    int team = 32;
    while (team * channels > SBN_CUDA_THREADS || (team > 1 && team / 2 >= members))
        team /= 2;
    int channel = (int)threadIdx.x / team;
    int teammate = (int)threadIdx.x % team;

    sbn_sums total = {0, 0};
    if (channel < channels) {
#pragma unroll 8
        for (int member = teammate; member < members; member += team) {
            sbn_sums part = get(member, channel);
            total.sum += part.sum;
            total.dot += part.dot;
        }
    }
    for (int distance = team / 2; distance > 0; distance /= 2) {
        total.sum += __shfl_xor_sync(~0U, total.sum, distance);
        total.dot += __shfl_xor_sync(~0U, total.dot, distance);
    }
    if (channel < channels && teammate == 0)
        put(channel, total);
}

// For the whole block. The last of `blocks` to come sees what all of them wrote before they came.
__device__ inline bool comes_last(unsigned *tickets, int blocks)
{
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(tickets, blocks - 1) == (unsigned)blocks - 1; // which leaves 0 behind
        __threadfence();
    }
    return __syncthreads_or(last);
}

__device__ inline void store_channel(const sbn_cuda_call &call, int channel, sbn_sums sums,
                                     double shift)
{
    if (call.layer.backward)
        sbn_store_parameter_gradients(&call.layer, channel, sums);
    if (!call.layer.training)
        return;
    double *payload = call.workspace->payload + channel;
    payload[sbn_array_offset(call.request.channels, SBN_SUM)] = sums.sum;
    payload[sbn_array_offset(call.request.channels, SBN_DOT)] = sums.dot;
    if (!call.layer.backward)
        payload[sbn_array_offset(call.request.channels, SBN_SHIFT)] = shift;
}

// Returns whether this block finished the tile.
template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward>
__device__ inline bool reduce_tile(const sbn_cuda_call &call, const Tile &tile)
{
    using W = Walk<kDtype, kArrangement>;
    __shared__ double centers[SBN_CUDA_THREADS];
    __shared__ ThreadSums<W::kSlots> sums;
    const sbn_cuda_plan &plan = call.plan;
    const sbn_tensors &tensors = call.layer.tensors;

    if ((int)threadIdx.x < plan.tile_columns) {
        int channel = tile.channel_of(plan, (int)threadIdx.x);
        if (tensors.count == 0)
            centers[threadIdx.x] = 0;
        else
            centers[threadIdx.x] = kBackward ? sbn_mean(&call.layer, channel)
                                             : sbn_shift(&tensors, &call.probes, channel);
    }
    __syncthreads();
    if constexpr (kBackward)
        with_walk<kDtype, kArrangement>(call, tile,
                                        [&](auto walk) { sum_gradients(walk, centers, sums); });
    else
        sum_moments<kDtype, kArrangement>(call, tile, centers, sums);
    __syncthreads();

    auto thread_sums = [&](int member, int channel) {
        int place = W::kRows ? member * plan.tile_channels + channel : channel * plan.team + member;
        return sums[place % W::kSlots][place / W::kSlots];
    };
    auto finish = [&](int channel, sbn_sums total) {
        store_channel(call, tile.first_channel + channel, total, centers[channel]);
    };
    auto partial = [&](int split, int channel) {
        return &call.workspace->partial_sums[(tile.first_channel + channel) * plan.splits + split];
    };
    add_members(tile.channels, plan.members, thread_sums, [&](int channel, sbn_sums total) {
        if (plan.splits == 1)
            finish(channel, total);
        else
            *partial(tile.split, channel) = total;
    });
    if (plan.splits == 1)
        return true;
    if (!comes_last(&call.workspace->tile_tickets[tile.index], plan.splits))
        return false;

    // Past the L1 cache, which other multiprocessors' stores do not reach.
    auto split_sums = [&](int split, int channel) {
        double2 both = __ldcg(reinterpret_cast<const double2 *>(partial(split, channel)));
        return sbn_sums{both.x, both.y};
    };
    add_members(tile.channels, plan.splits, split_sums, finish);
    return true;
}

// In training, block 0 is an extra one that numbers the exchange.
template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward>
__global__ void __launch_bounds__(SBN_CUDA_THREADS, SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR)
    reduce_kernel(const __grid_constant__ sbn_cuda_call call)
{
    int block = (int)blockIdx.x - call.layer.training;
    if (block < 0) {
        if (threadIdx.x == 0)
            number_exchange(call);
    } else if (!reduce_tile<kDtype, kArrangement, kBackward>(call, Tile(call, block))) {
        return;
    }
    if (!call.layer.training || !comes_last(&call.workspace->call_tickets, call.plan.tiles + 1))
        return;

    uint64_t sequence = load_fresh(&call.workspace->sequence);
    if (sequence != 0)
        post(call, sequence);
    if (call.polls)
        collect(call, sequence);
}

static __global__ void __launch_bounds__(SBN_CUDA_THREADS)
    collect_kernel(const __grid_constant__ sbn_cuda_call call)
{
    collect(call, call.workspace->sequence);
}
