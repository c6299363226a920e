// Which of the slots in proto/words.h an exchange uses. The GPU counts that by itself, so a tile
// can post without asking the host for the exchange's number.
#pragma once

#include "kernels/cuda/call.h"
#include "kernels/cuda/ptx.cuh"

// Every thread reads it when its kernel starts. The control block changes it once the reply has
// come, which is after all blocks have posted, or else marks it as broken for good.
class Turn
{
public:
    __device__ explicit Turn(const sbn_cuda_call &call) : bits(load_fresh(&call.workspace->turn)) {}

    __device__ unsigned slot() const
    {
        return bits & ~kBroken;
    }
    __device__ unsigned next_slot() const
    {
        return slot() + 1 < SBN_WORD_SLOTS ? slot() + 1 : 0;
    }
    __device__ bool is_broken() const
    {
        return bits & kBroken;
    }

    __device__ void end(const sbn_cuda_call &call, bool replied) const
    {
        store_fresh(&call.workspace->turn, replied ? next_slot() : bits | kBroken);
    }

    __device__ sbn_word_slot &on_host(const sbn_cuda_call &call) const
    {
        return call.segment->words.slots[slot()];
    }
    __device__ sbn_cuda_relay &relay(const sbn_cuda_call &call) const
    {
        return call.workspace->relays[slot()];
    }

private:
    static constexpr unsigned kBroken = 1U << 31;
    unsigned bits;
};

// A pair of words for each channel of the block's tile: its request, and then its reply.
__device__ inline WordPair *pairs_of_tile()
{
    __shared__ WordPair pairs[SBN_CUDA_THREADS];
    return pairs;
}

__device__ inline bool has_landed(WordPair pair)
{
    return pair.first && pair.second;
}

__device__ inline WordPair failed_pair()
{
    return {sbn_encode_double(SBN_NAN), sbn_encode_double(SBN_NAN)};
}
