// A request in words, as proto/words.h describes it. Nothing here waits for a store, or orders two.
#pragma once

#include "kernels/cuda/tile_totals.cuh"
#include "kernels/cuda/turn.cuh"

template <sbn_dtype kDtype>
constexpr sbn_encoding kEncodingOf = kDtype == SBN_FLOAT16    ? SBN_ENCODE_FLOAT16
                                     : kDtype == SBN_BFLOAT16 ? SBN_ENCODE_BFLOAT16
                                                              : SBN_ENCODE_DOUBLES;

// For the whole control block. Returns the exchange's number, or 0 if the group is broken. The
// number comes from the segment, since the host may have made exchanges between two replays of a
// graph.
__device__ inline uint64_t post_header(const sbn_cuda_call &call, Turn turn, sbn_encoding encoding)
{
    __shared__ uint64_t number;
    sbn_segment *segment = call.segment;
    const uint64_t count = count_valid(call.layer);
    if (threadIdx.x == 0) {
        const WordPair rank = load_pair(&segment->rank.posted);
        const bool abandoned = (uint32_t)rank.second;
        number = abandoned ? 0 : rank.first + 1;
    }
    __syncthreads();
    const uint64_t sequence = number;
    if (sequence == 0 || threadIdx.x >= sbn_count_header_words(&call.request))
        return sequence;
    store_word(
        &segment->words.headers[sequence & 1][threadIdx.x],
        sbn_header_word(&call.request, count, {turn.slot(), encoding}, sequence, threadIdx.x));
    if (threadIdx.x == 0)
        store_word(&segment->rank.posted, sequence);
    return sequence;
}

template <sbn_encoding kEncoding, bool kBackward>
__device__ inline WordPair encode(const sbn_cuda_call &call, const Total &total)
{
    const Sums<double> &sums = total.sums;
    if (kBackward && kEncoding == SBN_ENCODE_DOUBLES)
        return {sbn_encode_double(sums.sum), sbn_encode_double(sums.dot)};
    if (kBackward)
        return {sbn_encode_sums(sums.sum, sums.dot), 0};
    const double per_value = 1 / (double)count_valid(call.layer);
    const sbn_moments moments = sbn_center(sums.sum, sums.dot, total.shift, per_value);
    if (kEncoding == SBN_ENCODE_DOUBLES)
        return {sbn_encode_double(moments.mean), sbn_encode_double(moments.deviations)};
    return {sbn_encode_moments(moments, per_value, kEncoding), 0};
}

// For the whole block that has finished a tile. A rank without values posts too, since the reply
// must show that every block has come this far.
template <sbn_encoding kEncoding, bool kBackward>
__device__ inline void post_tile(const sbn_cuda_call &call, const Tile &tile, const Total &total,
                                 Turn turn)
{
    // The slot may hold a request that the peers have yet to merge.
    if (turn.is_broken())
        return;
    // Adjacent threads store adjacent words, so that they cross the bus together.
    WordPair *pairs = pairs_of_tile();
    if (total.channel >= 0)
        pairs[total.channel - tile.first_channel] = encode<kEncoding, kBackward>(call, total);
    __syncthreads();
    if ((int)threadIdx.x >= tile.channels)
        return;
    const int channel = tile.first_channel + (int)threadIdx.x;
    if (kEncoding == SBN_ENCODE_DOUBLES)
        store_pair(&turn.on_host(call).request[2 * channel], pairs[threadIdx.x]);
    else
        store_word(&turn.on_host(call).request[channel], pairs[threadIdx.x].first);
}
