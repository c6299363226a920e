// The sums of a tile's whole channels: threads, then blocks, then splits, each added in a fixed
// order. Which block finishes last changes who does the work, never the result.
#pragma once

#include "kernels/cuda/tile_sums.cuh"

// The sums of a whole channel, if this thread has ended up with them.
struct Total {
    int channel = -1;
    Sums<double> sums = {};
    double shift = 0;
};

// For the whole block, with a TileSums. Returns whether this block finished the tile.
template <typename BlockSums>
__device__ inline bool reduce_tile(const sbn_cuda_call &call, const Tile &tile, Total &total)
{
    constexpr bool kHasShift = !BlockSums::kIsBackward;
    const int splits = call.plan.splits;
    const BlockSums block(call, tile);
    const Sums<double> own = block.add_up();
    auto partials_of = [&](int channel) {
        return reinterpret_cast<double2 *>(&call.workspace->partial_sums[channel * splits]);
    };
    auto shift_of = [&](int channel) { return &call.workspace->shifts[channel]; };
    if (block.team.leads()) {
        const int channel = tile.first_channel + block.team.channel;
        const double shift = kHasShift ? block.shift() : 0;
        if (splits == 1)
            total = {channel, own, shift};
        else
            partials_of(channel)[tile.split] = {own.sum, own.dot};
        if (kHasShift && splits > 1 && tile.split == 0)
            *shift_of(channel) = shift;
    }
    if (splits == 1)
        return true;
    if (!comes_last(&call.workspace->tile_tickets[tile.index], splits))
        return false;

    // Past the L1 cache, which other multiprocessors' stores do not reach.
    const Team team(tile.channels, splits, call.plan.split_adder_bits);
    const int channel = tile.first_channel + team.channel;
    const double shift = kHasShift && team.leads() ? __ldcg(shift_of(channel)) : 0;
    const Sums<double> sums = team.add_up<16>([&](int split) {
        double2 both = __ldcg(&partials_of(channel)[split]);
        return Sums<double>{both.x, both.y};
    });
    if (team.leads())
        total = {channel, sums, shift};
    return true;
}

__device__ inline void store_parameter_gradients(const sbn_cuda_call &call, const Total &total)
{
    if (total.channel >= 0)
        sbn_store_parameter_gradients(&call.layer, total.channel, count_valid(call.layer) > 0,
                                      {total.sums.sum, total.sums.dot});
}
