// The reducing kernel, for the parameters' gradients in eval, and for a fenced exchange.
#pragma once

#include "kernels/cuda/fenced.cuh"

// In training, block 0 is an extra one that numbers the exchange.
template <sbn_dtype kDtype, sbn_arrangement kArrangement, bool kBackward>
__global__ void __launch_bounds__(SBN_CUDA_THREADS, SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR)
    reduce_kernel(const __grid_constant__ sbn_cuda_call call)
{
    wait_for_earlier_kernel();
    const int block = (int)blockIdx.x - call.layer.training;
    Total total;
    if (block < 0) {
        if (threadIdx.x == 0)
            number_exchange(call);
    } else if (!reduce_tile<TileSums<kDtype, kArrangement, kBackward>>(call, Tile(call, block),
                                                                       total)) {
        return;
    }
    const bool posts = call.layer.training && stage<kBackward>(call, total);
    const uint64_t sequence = posts ? load_fresh(&call.workspace->sequence) : 0;
    if (posts)
        post(call, sequence);
    // While the worker merges.
    if (kBackward)
        store_parameter_gradients(call, total);
    if (posts && call.collects)
        collect<kBackward>(call, threadIdx.x == 0 && await_reply(call, sequence), (int)threadIdx.x,
                           SBN_CUDA_THREADS);
}
