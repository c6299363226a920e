// A training call whose exchange is in words.
//
// Normally it is one launch. Block 0 is the control block. Each other block reduces its share of a
// tile, and the last of a tile's blocks posts the tile's channels. Each block then starts loading
// its share again, which the caches still hold, waits for its own channels, and transforms it. The
// first block of each tile also updates the running statistics. deferral.cuh keeps the waiting
// blocks from holding up work that the reply depends on.
//
// Tensors that exceed the cache, or need more blocks than can run at once, leave the transform to a
// second kernel, and so does a rank that shares its GPU. Then only the control block waits.
//
// If the group is broken, the results are NaN, and later calls post nothing. Nothing here comes
// from the host's count of calls, so a captured graph replays correctly.
#pragma once

#include "kernels/cuda/control.cuh"
#include "kernels/cuda/post.cuh"
#include "kernels/cuda/receive.cuh"
#include "kernels/cuda/transform.cuh"

struct Passes {
    sbn_cuda_call reduce;
    sbn_cuda_call transform; // with the same plan
    bool is_one_launch;
    uint64_t signal; // for rank.gpu_finished, or 0
};

template <bool kBackward>
__device__ inline void finish_channel(const sbn_layer *layer, const PolledReply &reply, int channel)
{
    if (!kBackward) {
        sbn_channel values = {};
        reply.find_statistics(layer, channel, values);
        layer->saved[channel] = values.mean;
        layer->saved[layer->tensors.channels + channel] = values.invstd;
    }
    update_channel<kBackward>(layer, reply, channel);
}

// Returns whether the block has stayed for the end of the exchange.
template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward>
__device__ inline bool finish_tile(const sbn_cuda_call &call, Turn turn, int block,
                                   Columns<kDtype> &columns)
{
    const Tile tile(call, block);
    const sbn_layer &layer = call.layer;
    const PolledReply reply(call, tile, turn, block);
    const bool updates = tile.split == 0 && (int)threadIdx.x < tile.channels;
    const int channel = tile.first_channel + (int)threadIdx.x;
    if (!kBackward && updates && layer.running_mean) {
        const int offset = channel * sbn_dtype_size(layer.running_dtype);
        prefetch(static_cast<const char *>(layer.running_mean) + offset);
        prefetch(static_cast<const char *>(layer.running_variance) + offset);
    }
    bool has_stayed = false;
    if (sbn_needs_transform(&layer))
        with_walk<kDtype, kArrangement, Order::kReversed>(call, tile, [&](auto walk) {
            has_stayed = transform<kBackward>(call, tile, walk, reply, columns);
        });
    else if (tile.split == 0)
        has_stayed = reply.await();
    if (has_stayed && updates)
        SBN_WITH_KNOWN_TYPES(finish_channel<kBackward>, &layer, reply, channel);
    return has_stayed;
}

template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward>
__global__ void __launch_bounds__(SBN_CUDA_THREADS, SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR)
    train_kernel(const __grid_constant__ Passes passes)
{
    // The transform's columns take the place of the reduction's sums.
    using Sums = TileSums<kDtype, kArrangement, kBackward, Columns<kDtype>>;
    const sbn_cuda_call &call = passes.reduce;
    wait_for_earlier_kernel();
    if (passes.is_one_launch && threadIdx.x == 0)
        count_start(call);
    const Turn turn(call);
    int block = (int)blockIdx.x - 1;
    if (block >= 0) {
        const Tile tile(call, block);
        Total total;
        if (reduce_tile<Sums>(call, tile, total))
            post_tile<kEncodingOf<kDtype>, kBackward>(call, tile, total, turn);
        // While the worker merges.
        if (kBackward)
            store_parameter_gradients(call, total);
    } else {
        const uint64_t sequence = post_header(call, turn, kEncodingOf<kDtype>);
        if (passes.is_one_launch)
            end_exchange_for_tiles(call, turn, sequence);
        else if (call.collects)
            end_exchange_for_next_kernel(call, turn, sequence);
        else if (threadIdx.x == 0)
            call.workspace->sequence = sequence;
    }
    if (!passes.is_one_launch)
        return;

#pragma unroll 1
    while (block < 0 || finish_tile<kDtype, kArrangement, kBackward>(passes.transform, turn, block,
                                                                     Sums::spare())) {
        block = take_deferred(call, turn);
        if (block < 0)
            break;
    }
    if (passes.signal && comes_last(&call.workspace->call_tickets, (int)gridDim.x) &&
        threadIdx.x == 0)
        store_release_system(&call.segment->rank.gpu_finished, passes.signal);
}

// After the host has waited for the reply.
static __global__ void __launch_bounds__(SBN_CUDA_THREADS)
    collect_words_kernel(const __grid_constant__ sbn_cuda_call call)
{
    wait_for_earlier_kernel();
    const Turn turn(call);
    const uint64_t sequence = call.workspace->sequence;
    // Thread 0 goes on to change both.
    __syncthreads();
    end_exchange_for_next_kernel(call, turn, sequence);
}

struct Signal {
    const uint64_t *word;
    uint64_t value;
};

// It stands in for waiting on an event, so that calls need not record one.
static __global__ void follow_kernel(Signal signal)
{
    while (load_acquire_system(signal.word) < signal.value) {
    }
}
