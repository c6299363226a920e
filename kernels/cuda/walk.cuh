// One thread's way through the tensors, as kernels/cuda/plan.h lays it out.
#pragma once

#include "kernels/cuda/pack.cuh"

// A block's share of the call.
struct Tile {
    int index, split;
    int first_channel, channels;

    __device__ Tile(const sbn_cuda_call &call, int block)
        : index(block % call.plan.tiles), split(block / call.plan.tiles),
          first_channel(index * call.plan.tile_channels),
          channels(min(call.plan.tile_channels, call.layer.tensors.channels - first_channel))
    {
    }

    // Columns past the last channel repeat it, so that every column has something to read.
    __device__ int channel_of(const sbn_cuda_plan &plan, int column) const
    {
        return first_channel + min(column % plan.tile_channels, channels - 1);
    }
};

// Where a pack is. With no lanes it is past the end.
struct Spot {
    int64_t line;
    int64_t start; // of lane 0 in the line; negative where a plane begins inside the pack
    unsigned lanes;
};

template <sbn_dtype kDtype, sbn_arrangement kArrangement>
class Walk
{
public:
    using Bits = typename Element<kDtype>::Bits;
    using Real = typename Element<kDtype>::Real;
    static constexpr bool kRows = kArrangement == SBN_ROWS;
    static constexpr int kLanes =
        kArrangement == SBN_STRIDED ? 1 : SBN_CUDA_PACK_BYTES / sizeof(Bits);
    // The channels of one pack.
    static constexpr int kSlots = kRows ? kLanes : 1;
    using Values = Pack<kDtype, kLanes>;

    __device__ Walk(const sbn_cuda_call &call, const Tile &tile) : call(call)
    {
        const sbn_cuda_plan &plan = call.plan;
        int teammate = (int)threadIdx.x % plan.team;
        int team = (int)threadIdx.x / plan.team;
        bool has_work;
        if (kRows) {
            int block_lines = SBN_CUDA_THREADS / plan.team;
            first_column = teammate * kLanes;
            line = tile.split * block_lines + team;
            pack = tile.index * plan.team + teammate;
            has_work = team < block_lines && pack < plan.line_packs;
        } else {
            int place = tile.split * plan.team + teammate;
            first_column = team;
            channel = tile.first_channel + team;
            line = place < plan.line_packs ? 0 : place / (int)plan.line_packs;
            pack = place - line * plan.line_packs;
            has_work = team < tile.channels;
        }
        if (!has_work)
            line = plan.lines;
    }

    __device__ static int slot_of(int lane)
    {
        return kRows ? lane : 0;
    }
    __device__ int column_of(int lane) const
    {
        return first_column + slot_of(lane);
    }
    __device__ bool done() const
    {
        return line >= call.plan.lines;
    }
    __device__ bool has(sbn_role role) const
    {
        return call.layer.tensors.views[role].data;
    }

    __device__ Spot next()
    {
        Spot spot = here();
        line += call.plan.step_lines;
        if (kArrangement == SBN_PLANES) {
            pack += call.plan.step_packs;
            if (pack >= call.plan.line_packs) {
                pack -= call.plan.line_packs;
                line++;
            }
        }
        return spot;
    }

    // Lanes outside the tensor read as 0.
    __device__ Values load(sbn_role role, const Spot &spot) const
    {
        Values values;
        if (spot.lanes)
            values.load(address(role, spot), spot.lanes);
        return values;
    }

    __device__ void store(sbn_role role, const Spot &spot, const Values &values) const
    {
        if (spot.lanes)
            values.store(address(role, spot), spot.lanes);
    }

private:
    const sbn_cuda_call &call;
    int64_t line, pack;
    int channel = 0;
    int first_column;

    __device__ static unsigned first_lanes(int64_t count)
    {
        return (1U << (count >= kLanes ? kLanes : max((int)count, 0))) - 1;
    }

    __device__ int64_t line_offset(sbn_role role, int64_t at) const
    {
        const sbn_tensors &tensors = call.layer.tensors;
        const sbn_view &view = tensors.views[role];
        if (kRows)
            return at * (view.strides[0] * call.plan.fold);
        return channel * view.channel_stride +
               (kArrangement == SBN_PLANES ? at * view.strides[1] : sbn_offset(&tensors, role, at));
    }

    __device__ Bits *address(sbn_role role, const Spot &spot) const
    {
        return static_cast<Bits *>(call.layer.tensors.views[role].data) +
               (line_offset(role, spot.line) + spot.start);
    }

    __device__ Spot here() const
    {
        const sbn_tensors &tensors = call.layer.tensors;
        Spot spot = {line, 0, 1};
        if (kRows) {
            int64_t rows_left = tensors.count - line * call.plan.fold;
            int rows = rows_left < call.plan.fold ? (int)rows_left : call.plan.fold;
            spot.start = pack * kLanes;
            spot.lanes = first_lanes(rows * tensors.channels - (int)spot.start);
        } else if (kArrangement == SBN_PLANES) {
            spot.start = pack * kLanes - (line_offset(SBN_X, line) & (kLanes - 1));
            spot.lanes = first_lanes(tensors.sizes[0] - spot.start);
            if (pack == 0)
                spot.lanes &= ~first_lanes(-spot.start);
        }
        if (done())
            spot.lanes = 0;
        return spot;
    }
};

// A NaN gate lets the value through.
template <typename Real>
__device__ inline Real gated(Real value, Real gate)
{
    return gate <= 0 ? 0 : value;
}
