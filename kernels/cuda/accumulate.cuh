// One thread's sums. Most GPUs are slow at fp64, so a thread adds short runs in fp32, each lane on
// its own, and only the runs' totals in fp64.
#pragma once

#include "kernels/cuda/walk.cuh"

constexpr int kRunLength = 16;

// A block's sums, by slot and thread. They are touched once a run, so they need no registers.
template <int kSlots>
using ThreadSums = sbn_sums[kSlots][SBN_CUDA_THREADS];

// A run of moments is taken about its own first value. An outlier then costs precision only in the
// one run that it dominates anyway.
template <typename Real>
struct MomentsRun {
    Real origin = 0, sum = 0, sumsq = 0;
    int count = 0;

    __device__ void add(Real x, bool is_first)
    {
        origin = is_first ? x : origin;
        Real deviation = x - origin;
        count++;
        sum += deviation;
        sumsq = fma(deviation, deviation, sumsq);
    }

    __device__ void add_to(sbn_sums &total, double shift) const
    {
        double distance = (double)origin - shift;
        double moved = (double)sum + (double)count * distance;
        total.sum += moved;
        total.dot += (double)sumsq + distance * ((double)sum + moved);
    }
};

// The shifts are volatile so that they, too, stay out of the registers.
template <typename Real, int kInFlight, typename W>
__device__ inline void add_moments(W walk, const volatile double *shifts,
                                   ThreadSums<W::kSlots> &sums)
{
    while (!walk.done()) {
        MomentsRun<Real> runs[W::kLanes];
#pragma unroll 1
        for (int taken = 0; taken < kRunLength && !walk.done(); taken += kInFlight) {
            typename W::Values x[kInFlight];
            typename W::Spot spots[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; i++) {
                spots[i] = walk.next();
                x[i] = walk.load(SBN_X, spots[i]);
            }
#pragma unroll
            for (int i = 0; i < kInFlight; i++)
#pragma unroll
                for (int lane = 0; lane < W::kLanes; lane++)
                    if (spots[i].has_lane(lane))
                        runs[lane].add(x[i].get(lane),
                                       W::kRegular ? i == 0 && taken == 0 : runs[lane].count == 0);
        }
#pragma unroll
        for (int lane = 0; lane < W::kLanes; lane++)
            runs[lane].add_to(sums[W::slot_of(lane)][threadIdx.x], shifts[walk.column_of(lane)]);
    }
}

template <typename W>
__device__ inline void clear_sums(ThreadSums<W::kSlots> &sums)
{
#pragma unroll
    for (int slot = 0; slot < W::kSlots; slot++)
        sums[slot][threadIdx.x] = {0, 0};
}

template <sbn_dtype kDtype, sbn_arrangement kArrangement, typename W = Walk<kDtype, kArrangement>>
__device__ inline void sum_moments(const sbn_cuda_call &call, const Tile &tile,
                                   const double *shifts, ThreadSums<W::kSlots> &sums)
{
    clear_sums<W>(sums);
    with_walk<kDtype, kArrangement>(call, tile, [&](auto walk) {
        add_moments<typename W::Real, SBN_CUDA_PACKS_IN_FLIGHT>(walk, shifts, sums);
    });

    // Squares overflow fp32 from about 1e19. Such data is rare, and gets a second try in fp64.
    if constexpr (kDtype == SBN_FLOAT32 || kDtype == SBN_BFLOAT16) {
        bool finite = true;
#pragma unroll
        for (int slot = 0; slot < W::kSlots; slot++)
            finite = finite && isfinite(sums[slot][threadIdx.x].dot);
        if (!finite) {
            clear_sums<W>(sums);
            add_moments<double, 1>(W(call, tile), shifts, sums);
        }
    }
}

// The mean is subtracted in two parts: the nearest Real from each value, and the rest from each
// run.
template <typename W>
__device__ inline void sum_gradients(W walk, const double *means, ThreadSums<W::kSlots> &sums)
{
    using Real = typename W::Real;
    constexpr int kInFlight = SBN_CUDA_PACKS_IN_FLIGHT / 2; // of each tensor
    const bool has_gate = walk.has(SBN_GATE);
    Real centers[W::kSlots];
#pragma unroll
    for (int slot = 0; slot < W::kSlots; slot++)
        centers[slot] = (Real)means[walk.column_of(slot)];

    clear_sums<W>(sums);
    while (!walk.done()) {
        Real sum[W::kLanes] = {}, dot[W::kLanes] = {};
#pragma unroll 1
        for (int taken = 0; taken < kRunLength && !walk.done(); taken += kInFlight) {
            typename W::Values x[kInFlight], dy[kInFlight], gate[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; i++) {
                typename W::Spot spot = walk.next();
                x[i] = walk.load(SBN_X, spot);
                dy[i] = walk.load(SBN_ADDEND, spot);
                if (has_gate)
                    gate[i] = walk.load(SBN_GATE, spot);
            }
#pragma unroll
            for (int i = 0; i < kInFlight; i++) {
#pragma unroll
                for (int lane = 0; lane < W::kLanes; lane++) {
                    Real term =
                        has_gate ? gated(dy[i].get(lane), gate[i].get(lane)) : dy[i].get(lane);
                    sum[lane] += term;
                    dot[lane] = fma(term, x[i].get(lane) - centers[W::slot_of(lane)], dot[lane]);
                }
            }
        }
#pragma unroll
        for (int lane = 0; lane < W::kLanes; lane++) {
            double rest = means[walk.column_of(lane)] - (double)centers[W::slot_of(lane)];
            sbn_sums &total = sums[W::slot_of(lane)][threadIdx.x];
            total.sum += (double)sum[lane];
            total.dot += (double)dot[lane] - rest * (double)sum[lane];
        }
    }
}
