#include "kernels/cuda/launch.h"

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/train.cuh"

#include <cuda_runtime.h>
#include <initializer_list>

namespace
{

using Kernel = void (*)(sbn_cuda_call);

// Indexed by whether the call is backward.
struct Kernels {
    Kernel reduce[2], transform[2];
    void (*train[2])(Passes);
};

template <sbn_dtype kDtype, sbn_arrangement kArrangement>
Kernels kernels_of()
{
    return {{reduce_kernel<kDtype, kArrangement, false>, reduce_kernel<kDtype, kArrangement, true>},
            {transform_kernel<kDtype, kArrangement, false>,
             transform_kernel<kDtype, kArrangement, true>},
            {train_kernel<kDtype, kArrangement, false>, train_kernel<kDtype, kArrangement, true>}};
}

template <sbn_dtype kDtype>
Kernels kernels_of(int arrangement)
{
    if (arrangement == SBN_PLANES)
        return kernels_of<kDtype, SBN_PLANES>();
    return arrangement == SBN_ROWS ? kernels_of<kDtype, SBN_ROWS>()
                                   : kernels_of<kDtype, SBN_STRIDED>();
}

Kernels kernels_of(int dtype, int arrangement)
{
    switch (dtype) {
    case SBN_FLOAT32:
        return kernels_of<SBN_FLOAT32>(arrangement);
    case SBN_FLOAT64:
        return kernels_of<SBN_FLOAT64>(arrangement);
    case SBN_FLOAT16:
        return kernels_of<SBN_FLOAT16>(arrangement);
    default:
        return kernels_of<SBN_BFLOAT16>(arrangement);
    }
}

Kernels kernels_for(const sbn_cuda_call *call)
{
    return kernels_of(call->layer.tensors.dtype, call->plan.arrangement);
}

template <typename Argument>
cudaError_t launch(void (*kernel)(Argument), int blocks, const Argument &argument, bool overlaps,
                   cudaStream_t stream, int threads = SBN_CUDA_THREADS)
{
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), 0, stream, &early, overlaps};
    return cudaLaunchKernelEx(&config, kernel, argument);
}

cudaError_t launch(Kernel kernel, int blocks, const sbn_cuda_call &call, cudaStream_t stream,
                   int threads = SBN_CUDA_THREADS)
{
    return launch(kernel, blocks, call, call.overlaps, stream, threads);
}

// Adjusts a copy of a call for its reduction, apart from the plan. It also counts a mask.
cudaError_t prepare_reduction(sbn_cuda_call &call, cudaStream_t stream)
{
    sbn_layer &layer = call.layer;
    sbn_tensors &tensors = layer.tensors;
    // The reduction reads no residual, and writes no tensor but a gated gradient.
    if (!sbn_can_gate_once(&layer))
        tensors.views[SBN_GATED].data = nullptr;
    if (layer.backward)
        return cudaSuccess;
    tensors.views[SBN_ADDEND].data = nullptr;
    if (layer.saved_valid) {
        constexpr int64_t kPerBlock = (int64_t)SBN_CUDA_THREADS * kPositionsInFlight;
        const int64_t blocks = (tensors.count + kPerBlock - 1) / kPerBlock;
        const int most = SBN_CUDA_THREADS;
        return launch(count_kernel, blocks < most ? (int)blocks : most, call, stream);
    }
    if (tensors.count > 0)
        call.probes = sbn_choose_probes(&tensors);
    return cudaSuccess;
}

// Adjusts a copy of a call for its transform, apart from the plan.
void prepare_transform(sbn_cuda_call &call)
{
    call.is_gated = sbn_can_gate_once(&call.layer);
    if (call.is_gated)
        call.layer = sbn_after_gating(&call.layer);
}

} // namespace

cudaError_t sbn_cuda_preload(bool with_words, bool *overlaps)
{
    cudaFuncAttributes attributes = {};
    int driver = 0;
    cudaError_t result = cudaDriverGetVersion(&driver);
    auto load = [&](auto kernel) {
        if (result == cudaSuccess)
            result = cudaFuncGetAttributes(&attributes, kernel);
    };
    for (Kernel kernel : {collect_kernel, collect_words_kernel, count_kernel})
        load(kernel);
    load(follow_kernel);
    // Older code does not wait for the kernel before it, and older drivers cannot capture such a
    // launch.
    *overlaps = attributes.ptxVersion >= 90 && driver >= 12030;
    for (int dtype = SBN_FLOAT32; dtype <= SBN_BFLOAT16; dtype++) {
        for (int arrangement = SBN_PLANES; arrangement <= SBN_STRIDED; arrangement++) {
            const Kernels kernels = kernels_of(dtype, arrangement);
            for (const bool backward : {false, true}) {
                load(kernels.reduce[backward]);
                load(kernels.transform[backward]);
                if (with_words)
                    load(kernels.train[backward]);
            }
        }
    }
    return result;
}

cudaError_t sbn_cuda_reduce(const sbn_cuda_call *call, cudaStream_t stream)
{
    sbn_cuda_call own = *call;
    if (cudaError_t error = prepare_reduction(own, stream))
        return error;
    own.plan = sbn_cuda_make_plan(&own.layer, own.multiprocessors,
                                  own.workspace ? SBN_CUDA_REDUCE : SBN_CUDA_REDUCE_UNSPLIT);
    int blocks = own.plan.tiles * own.plan.splits + own.layer.training;
    return launch(kernels_for(&own).reduce[own.layer.backward], blocks, own, stream);
}

cudaError_t sbn_cuda_collect(const sbn_cuda_call *call, cudaStream_t stream)
{
    constexpr int kThreads = 128, kMostBlocks = 16;
    int blocks = (call->layer.tensors.channels + kThreads - 1) / kThreads;
    return launch(collect_kernel, blocks < kMostBlocks ? blocks : kMostBlocks, *call, stream,
                  kThreads);
}

cudaError_t sbn_cuda_transform(const sbn_cuda_call *call, cudaStream_t stream)
{
    sbn_cuda_call own = *call;
    prepare_transform(own);
    own.plan = sbn_cuda_make_plan(&own.layer, own.multiprocessors, SBN_CUDA_TRANSFORM);
    if (!sbn_result_has_x(&own.layer) && !sbn_recomputes(&own.layer))
        own.layer.tensors.views[SBN_X].data = nullptr;
    int blocks = own.plan.update_blocks;
    if (sbn_needs_transform(&own.layer))
        blocks += own.plan.tiles * own.plan.splits;
    if (blocks == 0)
        return cudaSuccess;
    return launch(kernels_for(&own).transform[own.layer.backward], blocks, own, stream);
}

cudaError_t sbn_cuda_train(const sbn_cuda_call *call, uint64_t signal, bool *is_one_launch,
                           cudaStream_t stream)
{
    Passes passes = {*call, *call, false, signal};
    sbn_cuda_call &reduce = passes.reduce;
    // A call that waits on the host takes this plan too, and so has the same bits.
    const bool fits = sbn_cuda_plan_one_launch(&call->layer, call->multiprocessors,
                                               call->cache_bytes, &reduce.plan);
    if (cudaError_t error = prepare_reduction(reduce, stream))
        return error;
    if (!fits)
        reduce.plan = sbn_cuda_make_plan(&reduce.layer, call->multiprocessors, SBN_CUDA_REDUCE);
    *is_one_launch = passes.is_one_launch = fits && call->collects && !call->shares_the_gpu;
    prepare_transform(passes.transform);
    passes.transform.plan = reduce.plan;
    return launch(kernels_for(&reduce).train[call->layer.backward],
                  1 + reduce.plan.tiles * reduce.plan.splits, passes, call->overlaps, stream);
}

cudaError_t sbn_cuda_collect_words(const sbn_cuda_call *call, cudaStream_t stream)
{
    return launch(collect_words_kernel, 1, *call, stream);
}

cudaError_t sbn_cuda_follow(const sbn_segment *segment, uint64_t signal, cudaStream_t stream)
{
    return launch(follow_kernel, 1, Signal{&segment->rank.gpu_finished, signal}, false, stream, 1);
}
