// The transform: normalize, or the input gradient.
#pragma once

#include "kernels/cuda/inputs.cuh"

// The reply as an earlier kernel has left it in device memory, or none in eval.
class StoredReply
{
public:
    __device__ explicit StoredReply(const sbn_cuda_call &call) : call(call) {}

    __device__ bool await() const
    {
        wait_for_earlier_kernel();
        return true;
    }

    __device__ double variance(int channel) const
    {
        return array(SBN_VARIANCE)[channel];
    }

    __device__ void find_statistics(const sbn_layer *layer, int channel, sbn_channel &values) const
    {
        values.mean = sbn_mean(layer, channel);
        values.invstd = sbn_invstd(layer, channel);
    }

    __device__ sbn_sums grad_means(int channel) const
    {
        const sbn_sums totals = {array(SBN_SUM)[channel], array(SBN_DOT)[channel]};
        const uint64_t count = call.workspace->count;
        const double per_value = count ? 1 / (double)count : 0;
        return {totals.sum * per_value, totals.dot * per_value};
    }

    __device__ sbn_outcome outcome() const
    {
        const sbn_cuda_workspace &workspace = *call.workspace;
        return {workspace.sequence != 0, workspace.count, workspace.batches};
    }

private:
    const sbn_cuda_call &call;

    __device__ const double *array(int which) const
    {
        return call.workspace->payload + sbn_array_offset(call.request.channels, which);
    }
};

// In forward, `saved` must have been written.
template <bool kBackward, typename Reply>
__device__ inline void update_channel(const sbn_layer *layer, const Reply &reply, int channel)
{
    if (layer->coefficients)
        sbn_store_coefficients(layer, channel, kBackward ? reply.grad_means(channel) : sbn_sums{});
    if (kBackward)
        return;
    if (sbn_saves_parameters(layer))
        sbn_save_parameters(layer, channel);
    if (layer->earlier.mean)
        sbn_copy_earlier(layer, channel);
    if (channel == 0 && layer->earlier.batches)
        *layer->batches = *layer->earlier.batches;
    // Recomputing has no reply.
    if (!layer->training || !(layer->running_mean || layer->batches))
        return;
    const double mean = layer->saved[channel], variance = reply.variance(channel);
    const sbn_outcome outcome = reply.outcome();
    sbn_update_running(layer,
                       sbn_update_of(layer, outcome.replied ? outcome.count : 0, outcome.batches),
                       channel, mean, variance);
    if (channel == 0 && outcome.replied && sbn_counts_batch(layer, outcome.count))
        *layer->batches = outcome.batches + 1;
}

// Backward's affine map has the normalization's center.
template <typename Real>
struct Column {
    Affine<Real> forward;
    Real scale, offset, gain;
};

template <sbn_dtype kDtype>
using Columns = Column<typename Element<kDtype>::Real>[SBN_CUDA_THREADS];

__device__ inline void load_parameters(const sbn_layer *layer, int channel, sbn_channel &values)
{
    values = sbn_load_parameters(layer, channel);
}

template <bool kBackward, typename Reply, typename Real>
__device__ inline void work_out_column(const sbn_layer *layer, const Reply &reply, int channel,
                                       sbn_channel values, Column<Real> &column)
{
    reply.find_statistics(layer, channel, values);
    const sbn_sums means = kBackward && layer->training ? reply.grad_means(channel) : sbn_sums{};
    column.forward = Affine<Real>::of(sbn_normalization(layer, values));
    if (kBackward) {
        const sbn_affine exact = sbn_affine_of(layer, values, means);
        column.scale = (Real)exact.scale;
        column.offset = (Real)exact.offset;
        column.gain = (Real)exact.gain;
    }
}

// For the whole block, with `columns` in shared memory. The first loads are in flight while it
// waits for the reply. Returns false, and has stored nothing, if that wait does.
template <bool kBackward, typename W, typename Reply>
__device__ inline bool transform(const sbn_cuda_call &call, const Tile &tile, W walk,
                                 const Reply &reply, Column<typename W::Real> *columns)
{
    using Real = typename W::Real;
    const sbn_layer &layer = call.layer;
    Affine<Real> forward[W::kSlots], backward[W::kSlots];
    Real gains[W::kSlots];
    // Backward in fp64 has no registers in which to keep these from pack to pack.
    constexpr bool kReloads = kBackward && sizeof(Real) == 8;
    auto load_columns = [&] {
        for_each_lane<W::kSlots>([&](int slot) {
            const Column<Real> &column = columns[walk.column_of(slot)];
            forward[slot] = column.forward;
            backward[slot] = {column.forward.center, column.scale, column.offset};
            gains[slot] = column.gain;
        });
    };
    // Each column's fp64 arithmetic is done once, and shared.
    auto prepare = [&] {
        const bool has_column = (int)threadIdx.x < call.plan.tile_columns;
        const int channel = tile.channel_of(call.plan, (int)threadIdx.x);
        sbn_channel values = {};
        if (has_column)
            SBN_WITH_KNOWN_TYPES(load_parameters, &layer, channel, values);
        if (!reply.await())
            return false;
        if (has_column)
            SBN_WITH_KNOWN_TYPES(work_out_column<kBackward>, &layer, reply, channel, values,
                                 columns[threadIdx.x]);
        __syncthreads();
        if (!kReloads)
            load_columns();
        return true;
    };
    auto use = [&](const Inputs<W, kBackward> &inputs) {
        if (kReloads)
            load_columns();
        Real results[W::kLanes];
        if constexpr (kBackward) {
            inputs.gated(layer, walk, forward, results);
            if (sbn_result_has_x(&layer))
                for_each_lane<W::kLanes>([&](int lane) {
                    results[lane] += backward[W::slot_of(lane)].apply(inputs.x.get(lane));
                });
            for_each_lane<W::kLanes>([&](int lane) { results[lane] *= gains[W::slot_of(lane)]; });
        } else {
            inputs.normalize(walk, forward, results);
            activate(layer.activation, results);
        }
        if (!kBackward || walk.has(SBN_RESULT))
            inputs.store(walk, SBN_RESULT, results);
    };
    return for_each_input<kPacksInFlight<Real, kBackward>, kBackward>(walk, prepare, use, [] {});
}

// The first blocks update the running statistics, beside the others and off the exchange's path.
// The others retrace the reduction from its end, which is the part that is still in the cache.
template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward>
__global__ void __launch_bounds__(SBN_CUDA_THREADS, SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR)
    transform_kernel(const __grid_constant__ sbn_cuda_call call)
{
    __shared__ Columns<kDtype> memory;
    auto *const columns = memory;
    const sbn_cuda_plan &plan = call.plan;
    const StoredReply reply(call);
    const int block = (int)blockIdx.x - plan.update_blocks;
    if (block < 0) {
        int channel = (int)(blockIdx.x * SBN_CUDA_THREADS + threadIdx.x);
        wait_for_earlier_kernel();
        if (channel < call.layer.tensors.channels)
            SBN_WITH_KNOWN_TYPES(update_channel<kBackward>, &call.layer, reply, channel);
        return;
    }

    const Tile tile(call, plan.tiles * plan.splits - 1 - block);
    // Other inputs were complete before the reduction began, and may be read while it ends.
    if (kBackward && call.is_gated)
        wait_for_earlier_kernel();
    with_walk<kDtype, kArrangement, Order::kReversed>(
        call, tile, [&](auto walk) { transform<kBackward>(call, tile, walk, reply, columns); });
}
