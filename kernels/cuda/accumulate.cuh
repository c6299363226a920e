// One thread's sums. Most GPUs are slow at fp64, so a thread adds short runs in fp32, and the runs'
// totals with compensation. Only fp64 tensors, and sums that overflow, are added in fp64.
#pragma once

#include "kernels/cuda/inputs.cuh"
#include "kernels/cuda/team.cuh"

// In packs. A run gives a slot 16 or 32 values.
template <typename W>
constexpr int kRunLength = W::kSlots == W::kLanes ? 16 : SBN_CUDA_PACKS_IN_FLIGHT;

// Kahan's summation. Its error does not grow with the number of terms.
struct CompensatedSum {
    float total, excess;

    __device__ void add(float term)
    {
        float corrected = term - excess, next = total + corrected;
        excess = (next - total) - corrected;
        total = next;
    }
};

// The sums of x - origin and of its square.
template <typename Real, typename Count>
struct alignas(16) Moments {
    Real origin, sum, sumsq;
    Count count;

    __device__ Moments about(Real other) const
    {
        Real distance = origin - other, moved = fma((Real)count, distance, sum);
        return {other, moved, fma(distance, sum + moved, sumsq), count};
    }
};
using ThreadMoments = Moments<float, int>;

// It only chooses an origin, and so need not be exact.
template <typename Count>
__device__ inline float rough_mean(float sum, Count count)
{
    return count > 0 ? sum * rough_reciprocal((float)count) : 0;
}

// Calls use(x) with each of a slot's values in the packs.
template <typename W, int kPacks, typename Use>
__device__ inline void for_each_value(const typename W::Values (&x)[kPacks],
                                      const typename W::Spot (&spots)[kPacks], int slot, Use use)
{
#pragma unroll
    for (int i = 0; i < kPacks; i++)
#pragma unroll
        for (int lane = 0; lane < W::kLanes; lane++)
            if (W::slot_of(lane) == slot && spots[i].has_lane(lane))
                use(x[i].get(lane));
}

// The origin starts as the mean of the first loads, and follows the mean from run to run. So little
// can cancel, wherever the values lie and whichever of them are outliers.
template <typename W, typename Results>
__device__ inline void sum_moments(W walk, Results &results)
{
    constexpr int kInFlight = SBN_CUDA_PACKS_IN_FLIGHT;
    ThreadMoments moments[W::kSlots] = {}; // whose sumsq is that of the run alone
    CompensatedSum sumsq[W::kSlots] = {};
    while (!walk.done()) {
#pragma unroll 1
        for (int taken = 0; taken < kRunLength<W> && !walk.done(); taken += kInFlight) {
            typename W::Values x[kInFlight];
            typename W::Spot spots[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; i++) {
                spots[i] = walk.next();
                x[i] = walk.load(SBN_X, spots[i]);
            }
            if (walk.is_masked())
                for_each_lane<kInFlight>([&](int i) { walk.apply_mask(spots[i]); });
            // Without a mask, a slot of rows gets a value from the first pack, or none at all.
            if (moments[0].count == 0 || walk.is_masked()) {
#pragma unroll
                for (int slot = 0; slot < W::kSlots; slot++) {
                    if (moments[slot].count > 0)
                        continue;
                    float sum = 0;
                    int count = 0;
                    for_each_value<W>(x, spots, slot, [&](float value) { sum += value, count++; });
                    moments[slot].origin = rough_mean(sum, count);
                }
            }
#pragma unroll
            for (int slot = 0; slot < W::kSlots; slot++) {
                for_each_value<W>(x, spots, slot, [&own = moments[slot]](float value) {
                    float deviation = value - own.origin;
                    own.count++;
                    own.sum += deviation;
                    own.sumsq = fma(deviation, deviation, own.sumsq);
                });
            }
        }
#pragma unroll
        for (int slot = 0; slot < W::kSlots; slot++) {
            ThreadMoments &own = moments[slot];
            own = own.about(own.origin + rough_mean(own.sum, own.count));
            sumsq[slot].add(own.sumsq);
            own.sumsq = 0;
        }
    }
#pragma unroll
    for (int slot = 0; slot < W::kSlots; slot++) {
        moments[slot].sumsq = sumsq[slot].total;
        results.at(slot) = moments[slot];
    }
}

struct alignas(16) ThreadSums {
    CompensatedSum sum, dot;
};

// The sums of dy and of dy (x - center). Only a run's are in registers, which are scarce here.
// share() fills in the columns. Outside the tensor the gradient reads as 0, which adds nothing.
template <typename W, typename Share, typename Results>
__device__ inline void sum_gradients(const sbn_layer &layer, W walk, Share share,
                                     const Affine<float> *columns, Results &results)
{
    // Of each tensor. Irregular rows of 16-bit values have no registers for more.
    constexpr int kInFlight = W::kSlots == 8 && !W::kRegular ? 1 : SBN_CUDA_PACKS_IN_FLIGHT / 2;
    Affine<float> forward[W::kSlots];
    Sums<float> run[W::kSlots] = {};
    int taken = 0;
    auto prepare = [&] {
        for_each_lane<W::kSlots>([&](int slot) { results.at(slot) = {}; });
        share();
        for_each_lane<W::kSlots>([&](int slot) { forward[slot] = columns[walk.column_of(slot)]; });
        return true;
    };
    auto use = [&](const Inputs<W, true> &inputs) {
        float terms[W::kLanes];
        inputs.gated(layer, walk, forward, terms);
        for_each_lane<W::kLanes>([&](int lane) {
            const int slot = W::slot_of(lane);
            run[slot].sum += terms[lane];
            run[slot].dot =
                fma(terms[lane], inputs.x.get(lane) - forward[slot].center, run[slot].dot);
        });
    };
    for_each_input<kInFlight, true>(walk, prepare, use, [&] {
        taken = (taken + kInFlight) % kRunLength<W>;
        if (taken != 0 && !walk.done())
            return;
        for_each_lane<W::kSlots>([&](int slot) {
            ThreadSums own = results.at(slot);
            own.sum.add(run[slot].sum);
            own.dot.add(run[slot].dot);
            results.at(slot) = own;
            run[slot] = {};
        });
    });
}

// Either pass's sums, about the columns' exact centers.
template <int kInFlight, bool kBackward, typename W, typename Results>
__device__ inline void sum_in_fp64(const sbn_layer &layer, W walk, const double *centers,
                                   const Affine<typename W::Real> *columns, Results &results)
{
    Affine<typename W::Real> forward[W::kSlots] = {};
    Sums<double> sums[W::kSlots] = {};
    if (kBackward)
        for_each_lane<W::kSlots>([&](int slot) { forward[slot] = columns[walk.column_of(slot)]; });
    auto use = [&](const Inputs<W, kBackward> &inputs) {
        typename W::Real terms[W::kLanes] = {};
        if constexpr (kBackward)
            inputs.gated(layer, walk, forward, terms);
        for_each_lane<W::kLanes>([&](int lane) {
            Sums<double> &own = sums[W::slot_of(lane)];
            double deviation = inputs.x.get(lane) - centers[walk.column_of(lane)];
            double term = kBackward ? terms[lane] : deviation;
            if (inputs.spot.has_lane(lane))
                own = {own.sum + term, fma(term, deviation, own.dot)};
        });
    };
    for_each_input<kInFlight, kBackward>(
        walk, [] { return true; }, use, [] {});
    for_each_lane<W::kSlots>([&](int slot) { results.at(slot) = sums[slot]; });
}
