// What a thread reads at one place of its walk, and what follows from that alone.
#pragma once

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/walk.cuh"

// An sbn_affine without its gain.
template <typename Real>
struct Affine {
    Real center, scale, offset;

    __device__ static Affine of(const sbn_affine &exact)
    {
        return {(Real)exact.center, (Real)exact.scale, (Real)exact.offset};
    }

    __device__ Real apply(Real x) const
    {
        return fma(x - center, scale, offset);
    }
};

// A pack of each input, on a walk W.
template <typename W, bool kBackward>
struct Inputs {
    using Real = typename W::Real;
    typename W::Spot spot;
    typename W::Values x, addend, gate;

    __device__ void load(W &walk)
    {
        spot = walk.next();
        if (!kBackward || walk.has(SBN_X))
            x = walk.load(SBN_X, spot);
        if (kBackward || walk.has(SBN_ADDEND))
            addend = walk.load(SBN_ADDEND, spot);
        if (kBackward && walk.has(SBN_GATE))
            gate = walk.load(SBN_GATE, spot);
    }

    // At once, since there are no registers for a fourth input.
    __device__ void add_fork(const typename W::Values &fork)
    {
        Real sums[W::kLanes];
        for_each_lane<W::kLanes>([&](int lane) { sums[lane] = addend.get(lane) + fork.get(lane); });
        addend = typename W::Values(sums);
    }

    // Padding then reads as 0, as the places outside the tensor do.
    __device__ void clear_padding()
    {
        if (kBackward) {
            x.keep(spot.valid);
            addend.keep(spot.valid);
            gate.keep(spot.valid);
        }
    }

    __device__ void store(const W &walk, sbn_role role, const Real (&results)[W::kLanes]) const
    {
        typename W::Values values(results);
        if (walk.is_masked())
            values.keep(spot.valid);
        walk.store(role, spot, values);
    }

    // The activation's input. Both directions work it out here, and so get the same bits.
    __device__ void normalize(const W &walk, const Affine<Real> (&forward)[W::kSlots],
                              Real (&u)[W::kLanes]) const
    {
        for_each_lane<W::kLanes>(
            [&](int lane) { u[lane] = forward[W::slot_of(lane)].apply(x.get(lane)); });
        if (walk.has(kBackward ? SBN_GATE : SBN_ADDEND))
            for_each_lane<W::kLanes>(
                [&](int lane) { u[lane] += (kBackward ? gate : addend).get(lane); });
    }

    // The gradient of that input, which is stored too if the call has a place for it.
    __device__ void gated(const sbn_layer &layer, const W &walk,
                          const Affine<Real> (&forward)[W::kSlots], Real (&terms)[W::kLanes]) const
    {
        for_each_lane<W::kLanes>([&](int lane) { terms[lane] = addend.get(lane); });
        if (layer.activation.kind != SBN_IDENTITY) {
            Real u[W::kLanes];
            if (layer.gate_is_output)
                for_each_lane<W::kLanes>([&](int lane) { u[lane] = gate.get(lane); });
            else
                normalize(walk, forward, u);
            // Outside the tensor dy reads as 0, and an infinite u must not make that NaN.
            if (!sbn_is_piecewise_linear(layer.activation.kind))
                for_each_lane<W::kLanes>(
                    [&](int lane) { u[lane] = spot.has_lane(lane) ? u[lane] : 0; });
            differentiate(layer.activation, u, terms);
        }
        if (walk.has(SBN_GATED))
            store(walk, SBN_GATED, terms);
    }
};

// Backward has three inputs. In fp64 it also calls functions, which take many of the registers.
template <typename Real, bool kBackward>
constexpr int kPacksInFlight = SBN_CUDA_PACKS_IN_FLIGHT / (!kBackward          ? 1
                                                           : sizeof(Real) == 4 ? 2
                                                                               : 4);

// Calls use(inputs) for each place of the walk, kPacks at a time and then end_batch(). It may add
// places outside the tensor. The first loads are in flight during prepare(), which every thread
// calls. If that returns false, so does this at once.
template <int kPacks, bool kBackward, typename W, typename Prepare, typename Use, typename EndBatch>
__device__ inline bool for_each_input(W &walk, Prepare prepare, Use use, EndBatch end_batch)
{
    Inputs<W, kBackward> batch[kPacks];
    auto load = [&] {
        for_each_lane<kPacks>([&](int i) { batch[i].load(walk); });
        if (kBackward && walk.has(SBN_FORK)) {
            typename W::Values forks[kPacks];
            for_each_lane<kPacks>([&](int i) { forks[i] = walk.load(SBN_FORK, batch[i].spot); });
            for_each_lane<kPacks>([&](int i) { batch[i].add_fork(forks[i]); });
        }
    };
    load();
    if (!prepare())
        return false;
#pragma unroll 1
    while (true) {
        if (walk.is_masked()) {
            for_each_lane<kPacks>([&](int i) { walk.apply_mask(batch[i].spot); });
            for_each_lane<kPacks>([&](int i) { batch[i].clear_padding(); });
        }
        for_each_lane<kPacks>([&](int i) { use(batch[i]); });
        end_batch();
        if (walk.done())
            return true;
        load();
    }
}
