// One block's sums for each channel of its tile. The threads' are merged in fp32 too, so fp64 costs
// a few operations a channel, however long or short the walks are.
#pragma once

#include "kernels/cuda/accumulate.cuh"
#include "kernels/cuda/mask.cuh"

// For the whole block, which may have one at a time.
template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward, typename Spare = char>
class TileSums
{
    using W = Walk<kDtype, kArrangement>;
    using Real = typename W::Real;

public:
    static constexpr bool kIsBackward = kBackward;
    const Team team;

    // The probes are loaded here, and not used until the tensor has been read.
    __device__ TileSums(const sbn_cuda_call &call, const Tile &tile)
        : team(tile.channels, call.plan.members, call.plan.member_adder_bits), call(call),
          tile(tile), own_probes(kBackward || !team.has_channel()
                                     ? Probes{}
                                     : load_probes(tile.first_channel + team.channel))
    {
    }

    // Shared memory for other work, from the first barrier after add_up().
    __device__ static Spare &spare()
    {
        return shared().spare;
    }

    // As sbn_shift, for the team's channel.
    __device__ Real shift() const
    {
        return own_probes.median();
    }

    // The team's leader gets its channel's sums.
    __device__ Sums<double> add_up() const
    {
        if constexpr (kDtype == SBN_FLOAT64) {
            return add_up_in_fp64();
        } else {
            Sums<double> sums = kBackward ? add_up_gradients() : add_up_moments();
            // Squares overflow fp32 from about 1e19. Such data is rare, and gets a second try.
            if (kDtype != SBN_FLOAT16 && __syncthreads_or(!isfinite(sums.sum + sums.dot)))
                return add_up_in_fp64();
            return sums;
        }
    }

private:
    struct Probes {
        typename W::Bits bits[3];

        __device__ Real median() const
        {
            Real a = Element<kDtype>::widen(bits[0]), b = Element<kDtype>::widen(bits[1]);
            return fmax(fmin(a, b), fmin(fmax(a, b), Element<kDtype>::widen(bits[2])));
        }
    };

    struct Shared {
        double centers[SBN_CUDA_THREADS]; // by column
        Affine<Real> forward[kBackward ? SBN_CUDA_THREADS : 1];
        union {
            Members<ThreadMoments, W> moments;
            Members<ThreadSums, W> narrow;
            Members<Sums<double>, W> wide;
            Spare spare;
        };
    };

    const sbn_cuda_call &call;
    const Tile &tile;
    const Probes own_probes;

    __device__ static Shared &shared()
    {
        __shared__ Shared memory;
        return memory;
    }

    __device__ Probes load_probes(int channel) const
    {
        if (call.layer.tensors.count == 0)
            return {};
        const sbn_view &x = call.layer.tensors.views[SBN_X];
        auto *values = static_cast<const typename W::Bits *>(x.data) + channel * x.channel_stride;
        const sbn_probes at = call.layer.saved_valid ? call.workspace->probes : call.probes;
        return {{values[at.offsets[0]], values[at.offsets[1]], values[at.offsets[2]]}};
    }

    __device__ static void share_normalization(const sbn_layer *layer, int channel)
    {
        const sbn_channel values = sbn_load_channel(layer, channel);
        shared().centers[threadIdx.x] = values.mean;
        shared().forward[threadIdx.x] = Affine<Real>::of(sbn_normalization(layer, values));
    }

    __device__ void share_centers() const
    {
        if ((int)threadIdx.x < call.plan.tile_columns) {
            int channel = tile.channel_of(call.plan, (int)threadIdx.x);
            if constexpr (kBackward)
                SBN_WITH_KNOWN_TYPES(share_normalization, &call.layer, channel);
            else
                shared().centers[threadIdx.x] = load_probes(channel).median();
        }
        __syncthreads();
    }

    // The threads' moments are merged about their common mean, and only then moved to the shift.
    __device__ Sums<double> add_up_moments() const
    {
        with_walk<kDtype, kArrangement>(call, tile,
                                        [&](auto walk) { sum_moments(walk, shared().moments); });
        __syncthreads();
        auto member = shared().moments.of(call.plan, team);
        const float shift = this->shift();
        float sum = 0;
        long long count = 0;
        team.visit(member, [&](ThreadMoments part) {
            sum += part.about(shift).sum;
            count += part.count;
        });
        team.total(sum, count);
        const float mean = shift + rough_mean(sum, count);
        Sums<float> near = team.add_up([&](int index) {
            ThreadMoments part = member(index).about(mean);
            return Sums<float>{part.sum, part.sumsq};
        });
        auto exact = Moments<double, long long>{mean, near.sum, near.dot, count}.about(shift);
        return {exact.sum, exact.sumsq};
    }

    // The mean is subtracted in two parts: the nearest fp32 from each value, and the rest from the
    // total.
    __device__ Sums<double> add_up_gradients() const
    {
        with_walk<kDtype, kArrangement>(call, tile, [&](auto walk) {
            sum_gradients(
                call.layer, walk, [&] { share_centers(); }, shared().forward, shared().narrow);
        });
        __syncthreads();
        auto member = shared().narrow.of(call.plan, team);
        Sums<float> near = team.add_up([&](int index) {
            const ThreadSums part = member(index);
            return Sums<float>{part.sum.total, part.dot.total};
        });
        // The mean of an empty group is NaN.
        if (!team.has_channel() || count_valid(call.layer) == 0)
            return {0, 0};
        double rest =
            shared().centers[team.channel] - (double)shared().forward[team.channel].center;
        return {near.sum, fma(-rest, (double)near.sum, (double)near.dot)};
    }

    __device__ Sums<double> add_up_in_fp64() const
    {
        share_centers();
        if constexpr (kDtype == SBN_FLOAT64)
            with_walk<kDtype, kArrangement>(call, tile, [&](auto walk) {
                sum_in_fp64<kPacksInFlight<Real, kBackward>, kBackward>(
                    call.layer, walk, shared().centers, shared().forward, shared().wide);
            });
        else
            sum_in_fp64<1, kBackward>(call.layer, W(call, tile), shared().centers, shared().forward,
                                      shared().wide);
        __syncthreads();
        return team.add_up(shared().wide.of(call.plan, team));
    }
};
