// A block that waits for the reply holds its multiprocessor, and the reply may depend on work that
// has no room: the rest of its own grid, or a collective that a peer is waiting for. In both cases
// the block defers its transform and ends. The blocks that remain do the deferred transforms once
// the reply has come. The control block always remains, so room for two blocks is enough.
#pragma once

#include "kernels/cuda/turn.cuh"

// In sbn_cuda_relay::deferring.
constexpr unsigned kClosed = 1U << 31;

// For one thread of each block, at its start. The last block takes the count back to 0.
__device__ inline void count_start(const sbn_cuda_call &call)
{
    count_up_to(&call.workspace->started, gridDim.x - 1);
}

// For one thread, at its block's `check`-th look. About as many blocks leave as have yet to start,
// and more at each look. If all did, the few late ones would be left with the whole transform.
__device__ inline bool must_make_room(const sbn_cuda_call &call, unsigned check)
{
    constexpr unsigned kShares = 16;
    // The block's own start is in the count, so 0 means all.
    const unsigned started = load_fresh(&call.workspace->started);
    return started > 0 && blockIdx.x % kShares * started < kShares * (gridDim.x - started) * check;
}

// For one thread, after a barrier. Returns false if it is too late, since the exchange has ended.
__device__ inline bool defer(sbn_cuda_relay &relay, int block)
{
    const unsigned place = atomicAdd(&relay.deferring, 1U);
    if (place & kClosed)
        return false;
    // Whoever takes it must see the gradients that this block has stored.
    store_release_device(&relay.deferred[place], block + 1);
    return true;
}

// For one thread of the control block. Returns how many blocks have deferred.
__device__ inline unsigned close_deferrals(sbn_cuda_relay &relay)
{
    const unsigned count = atomicOr(&relay.deferring, kClosed);
    store_fresh(&relay.deferred_count, count + 1);
    return count;
}

// For one thread. Returns the block whose transform it has taken over, or -1.
__device__ inline int take_deferred_block(sbn_cuda_relay &relay)
{
    if ((load_fresh(&relay.deferring) & ~kClosed) == 0)
        return -1;
    unsigned count, entry;
    while (!(count = load_acquire_device(&relay.deferred_count))) {
    }
    const unsigned place = atomicAdd(&relay.taken, 1U);
    if (place >= count - 1)
        return -1;
    while (!(entry = load_acquire_device(&relay.deferred[place]))) {
    }
    relay.deferred[place] = 0;
    return (int)entry - 1;
}

// The same, for the whole block.
__device__ inline int take_deferred(const sbn_cuda_call &call, Turn turn)
{
    __shared__ int block;
    // Nobody defers in a broken group, and its relay is not cleared.
    if (turn.is_broken())
        return -1;
    if (threadIdx.x == 0)
        block = take_deferred_block(turn.relay(call));
    __syncthreads();
    return block;
}
