/* A layer call on a CUDA stream.
 *
 * Normally a kernel does the exchange itself and the host only enqueues. A kernel that polls would
 * hold up a peer on the same GPU, though. So until the worker has said that no peer is there, the
 * kernel only posts, the host waits, and a small kernel collects the reply. A call in two halves
 * is cut at the same place. */
#include "client/cuda/attachment.h"
#include "client/cuda/pointers.h"
#include "client/drain.h"
#include "client/exchange.h"
#include "proto/mailbox.h"
#include "proto/util/atomic.h"

static bool uses_workspace(const syncbn_group *group, const struct sbn_layer *layer)
{
    return layer->training || (group && group->gpu && sbn_needs_reduce(layer));
}

sbn_status sbn_gpu_admit(syncbn_group *group, const struct sbn_layer *layer, void *stream)
{
    int device = 0;
    if (sbn_cuda_status(cudaGetDevice(&device), "use a GPU"))
        return SBN_ERR_CUDA;
    sbn_status status = sbn_check_pointers(layer, device, stream);
    if (status || !uses_workspace(group, layer))
        return status;
    if (!group->gpu) {
        struct sbn_stream_place place;
        if (sbn_locate_stream(stream, &place))
            return SBN_ERR_CUDA;
        if (place.capturing)
            return client_fail(SBN_ERR_STATE,
                               "a group cannot set itself up on the GPU during a capture; run one "
                               "training step before it, or in C call syncbn_prepare_cuda");
    }
    return sbn_gpu_attach_to(group, device);
}

static sbn_status launched(cudaError_t result)
{
    return sbn_cuda_status(result, "launch a CUDA kernel");
}

static sbn_status evaluate(const struct sbn_cuda_call *call, cudaStream_t stream)
{
    if (sbn_needs_reduce(&call->layer) && launched(sbn_cuda_reduce(call, stream)))
        return SBN_ERR_CUDA;
    return launched(sbn_cuda_transform(call, stream));
}

static sbn_status evaluate_alone(const struct sbn_layer *layer, cudaStream_t stream)
{
    int device = 0, multiprocessors = 0;
    if (sbn_cuda_status(cudaGetDevice(&device), "use a GPU") ||
        sbn_cuda_status(
            cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device),
            "query the GPU"))
        return SBN_ERR_CUDA;
    return evaluate(&(struct sbn_cuda_call){.layer = *layer, .multiprocessors = multiprocessors},
                    stream);
}

static void warn_worker(syncbn_group *group, const struct sbn_stream_place *place)
{
    struct sbn_segment *segment = group->segment;
    if (place->capturing) {
        sbn_expect_replays(segment, group->doorbell);
        return;
    }
    uint64_t posted = sbn_load_seq_cst(&segment->rank.posted);
    uint64_t latest = segment->rank.enqueued > posted ? segment->rank.enqueued : posted;
    sbn_expect_post(segment, latest + 1, group->doorbell);
}

/* Whatever the wait comes to, the kernels after it find the same in the segment. */
static sbn_status wait_on_host(syncbn_group *group, const struct sbn_stream_place *place)
{
    if (sbn_ordering_end_call(&group->gpu->ordering, place, 0))
        return SBN_ERR_CUDA;
    if (!sbn_drain(group))
        sbn_exchange_await(group, sbn_load_seq_cst(&group->segment->rank.posted));
    return SBN_OK;
}

/* Sets `signal` if the call gives one. */
static sbn_status train(syncbn_group *group, struct sbn_cuda_call *call, enum sbn_halves halves,
                        const struct sbn_stream_place *place, uint64_t *signal)
{
    const bool polls = call->collects, uses_words = group->gpu->uses_words;
    call->collects = polls && halves == SBN_BOTH_HALVES &&
                     (uses_words || call->layer.tensors.channels <= SBN_CUDA_NARROW_CHANNELS);
    bool is_one_launch = false;
    if (halves & SBN_FIRST_HALF) {
        warn_worker(group, place);
        const uint64_t offered = sbn_ordering_next_signal(&group->gpu->ordering, place);
        if (launched(uses_words ? sbn_cuda_train(call, offered, &is_one_launch, place->stream)
                                : sbn_cuda_reduce(call, place->stream)))
            return SBN_ERR_CUDA;
        *signal = is_one_launch ? offered : 0;
    }
    if (is_one_launch || !(halves & SBN_SECOND_HALF))
        return SBN_OK;
    if ((!polls && wait_on_host(group, place)) ||
        (!call->collects &&
         launched((uses_words ? sbn_cuda_collect_words : sbn_cuda_collect)(call, place->stream))))
        return SBN_ERR_CUDA;
    return launched(sbn_cuda_transform(call, place->stream));
}

/* A graph with one half would be replayed without the other. */
static sbn_status check_one_capture(struct sbn_gpu *gpu, enum sbn_halves halves,
                                    const struct sbn_stream_place *place)
{
    const unsigned long long capture = place->capturing ? place->capture + 1 : 0;
    if (halves == SBN_FIRST_HALF)
        gpu->capture_of_post = capture;
    if (halves == SBN_SECOND_HALF && gpu->capture_of_post != capture)
        return client_fail(SBN_ERR_STATE, "a capture began or ended between syncbn_backward_post "
                                          "and syncbn_backward_wait; capture both or neither");
    return SBN_OK;
}

static sbn_status enqueue(syncbn_group *group, const struct sbn_layer_call *described,
                          enum sbn_halves halves)
{
    struct sbn_gpu *gpu = group->gpu;
    const struct sbn_layer *layer = &described->layer;
    struct sbn_stream_place place;
    if (sbn_locate_stream(described->stream, &place) || check_one_capture(gpu, halves, &place))
        return sbn_thread_error()->status;
    const uint32_t use = sbn_load_seq_cst(&group->segment->worker.gpu_use);
    struct sbn_cuda_call call = {
        .layer = *layer,
        .multiprocessors = gpu->multiprocessors,
        .cache_bytes = gpu->cache_bytes,
        .workspace = gpu->workspace,
        .overlaps = gpu->overlaps,
        .segment = gpu->segment,
        .request = described->request,
        .collects = place.capturing || use == SBN_GPU_EXCLUSIVE,
        .shares_the_gpu = use == SBN_GPU_SHARED,
    };
    uint64_t signal = 0;
    if (sbn_ordering_begin_call(&gpu->ordering, &place) ||
        (layer->training ? train(group, &call, halves, &place, &signal)
                         : evaluate(&call, place.stream)))
        return SBN_ERR_CUDA;
    return sbn_ordering_end_call(&gpu->ordering, &place, signal);
}

sbn_status sbn_gpu_run(syncbn_group *group, const struct sbn_layer_call *call,
                       enum sbn_halves halves)
{
    if (!uses_workspace(group, &call->layer))
        return evaluate_alone(&call->layer, call->stream);
    /* A broken group still gets its kernels, which write NaN. */
    if (enqueue(group, call, halves))
        return sbn_group_break(group);
    return call->layer.training && halves & SBN_SECOND_HALF ? sbn_group_failure(group) : SBN_OK;
}
