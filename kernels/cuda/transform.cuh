// The transforming kernel: normalize, or the input gradient.
#pragma once

#include "kernels/cuda/walk.cuh"

template <typename Real>
struct Affine {
    Real center, scale, offset, gain;
};

// Backward always has an addend. Forward has no gate, and its gain is 1.
template <bool kBackward, typename W>
__device__ inline void transform(const sbn_cuda_call &call, W walk,
                                 const Affine<typename W::Real> *columns)
{
    using Real = typename W::Real;
    constexpr int kInFlight = SBN_CUDA_PACKS_IN_FLIGHT / (kBackward ? 2 : 1); // of each tensor
    Affine<Real> affine[W::kSlots];
#pragma unroll
    for (int slot = 0; slot < W::kSlots; slot++)
        affine[slot] = columns[walk.column_of(slot)];

    const bool has_x = !kBackward || sbn_transform_reads_x(&call.layer);
    const bool has_addend = kBackward || walk.has(SBN_ADDEND);
    const bool has_gate = kBackward && walk.has(SBN_GATE);
    while (!walk.done()) {
        typename W::Spot spots[kInFlight];
        typename W::Values x[kInFlight], addend[kInFlight], gate[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; i++) {
            spots[i] = walk.next();
            if (has_x)
                x[i] = walk.load(SBN_X, spots[i]);
            if (has_addend)
                addend[i] = walk.load(SBN_ADDEND, spots[i]);
            if (has_gate)
                gate[i] = walk.load(SBN_GATE, spots[i]);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; i++) {
            typename W::Values results, terms;
#pragma unroll
            for (int lane = 0; lane < W::kLanes; lane++) {
                const Affine<Real> &a = affine[W::slot_of(lane)];
                Real term =
                    has_gate ? gated(addend[i].get(lane), gate[i].get(lane)) : addend[i].get(lane);
                Real result = fma(x[i].get(lane) - a.center, a.scale, a.offset) + term;
                if (kBackward)
                    result *= a.gain;
                else if (call.layer.relu)
                    result = gated(result, result);
                results.set(lane, result);
                terms.set(lane, term);
            }
            if (!kBackward || walk.has(SBN_RESULT))
                walk.store(SBN_RESULT, spots[i], results);
            if (kBackward && walk.has(SBN_GATED))
                walk.store(SBN_GATED, spots[i], terms);
        }
    }
}

template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward>
__global__ void __launch_bounds__(SBN_CUDA_THREADS, SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR)
    transform_kernel(const __grid_constant__ sbn_cuda_call call)
{
    using Real = typename Element<kDtype>::Real;
    const Tile tile(call, (int)blockIdx.x);

    // Each column's fp64 arithmetic is done once, and shared.
    __shared__ Affine<Real> columns[SBN_CUDA_THREADS];
    if ((int)threadIdx.x < call.plan.tile_columns) {
        int channel = tile.channel_of(call.plan, (int)threadIdx.x);
        sbn_sums means = {0, 0};
        if (kBackward && call.layer.training)
            means = call.workspace->means[channel];
        sbn_affine exact = sbn_affine_of(&call.layer, channel, means);
        columns[threadIdx.x] = {(Real)exact.center, (Real)exact.scale, (Real)exact.offset,
                                (Real)exact.gain};
    }
    __syncthreads();
    with_walk<kDtype, kArrangement>(call, tile,
                                    [&](auto walk) { transform<kBackward>(call, walk, columns); });
}
