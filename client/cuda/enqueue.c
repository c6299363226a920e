/* A layer call on a CUDA stream.
 *
 * Normally the reducing kernel does the exchange itself and the host only enqueues. A kernel that
 * polls would hold up a peer on the same GPU, though. So until the worker has said that no peer is
 * there, the kernel only posts, the host waits, and a small kernel collects the reply. */
#include "client/cuda/attachment.h"
#include "client/exchange.h"
#include "proto/atomic.h"
#include "proto/handshake.h"

/* A kernel that touched plain host memory would ruin the application's CUDA context. */
static sbn_status check_reachable(const void *data, const char *name)
{
    struct cudaPointerAttributes attributes;
    if (!data)
        return SBN_OK;
    if (sbn_cuda_status(cudaPointerGetAttributes(&attributes, data), "use a GPU"))
        return SBN_ERR_CUDA;
    if (attributes.type == cudaMemoryTypeUnregistered)
        return client_fail(SBN_ERR_ARGUMENT, "the batch is on CUDA, but %s is in plain host memory",
                           name);
    return SBN_OK;
}

static sbn_status check_memory(const struct sbn_layer *layer)
{
    /* One of each kind that callers allocate together: asking about all would slow every call. */
    if (check_reachable(layer->tensors.views[SBN_X].data, "x") ||
        check_reachable(layer->training ? layer->saved : NULL, "saved") ||
        check_reachable(layer->weight, "weight") ||
        check_reachable(layer->running_mean, "running_mean"))
        return sbn_thread_error()->status;
    return SBN_OK;
}

static bool uses_workspace(const syncbn_group *group, const struct sbn_layer *layer)
{
    return layer->training || (group && group->gpu && sbn_needs_reduce(layer));
}

sbn_status sbn_gpu_admit(syncbn_group *group, const struct sbn_layer *layer, void *stream)
{
    sbn_status status = check_memory(layer);
    if (status || !uses_workspace(group, layer))
        return status;
    if (!group->gpu) {
        struct sbn_stream_place place;
        if (sbn_locate_stream(stream, &place))
            return SBN_ERR_CUDA;
        if (place.capturing)
            return client_fail(SBN_ERR_STATE, "a group cannot set itself up on the GPU during a "
                                              "capture; call syncbn_prepare_cuda before it");
    }
    return sbn_gpu_attach(group);
}

static sbn_status launch_transform(const struct sbn_cuda_call *call, cudaStream_t stream)
{
    if (!sbn_needs_transform(&call->layer))
        return SBN_OK;
    return sbn_cuda_status(sbn_cuda_transform(call, stream), "launch a CUDA kernel");
}

static sbn_status launch_reduce(const struct sbn_cuda_call *call, cudaStream_t stream)
{
    return sbn_cuda_status(sbn_cuda_reduce(call, stream), "launch a CUDA kernel");
}

static sbn_status evaluate_alone(const struct sbn_layer *layer, cudaStream_t stream)
{
    int device = 0, multiprocessors = 0;
    if (sbn_cuda_status(cudaGetDevice(&device), "use a GPU") ||
        sbn_cuda_status(
            cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device),
            "query the GPU"))
        return SBN_ERR_CUDA;
    struct sbn_cuda_call call = {.layer = *layer};
    if (sbn_needs_reduce(layer)) {
        call.plan = sbn_cuda_make_plan(&layer->tensors, multiprocessors, false);
        if (launch_reduce(&call, stream))
            return SBN_ERR_CUDA;
    }
    call.plan = sbn_cuda_make_plan(&layer->tensors, multiprocessors, true);
    return launch_transform(&call, stream);
}

/* One call at a time may use the workspace and the segment. */
static sbn_status follow_mark(const struct sbn_stream_mark *mark,
                              const struct sbn_stream_place *place)
{
    const struct sbn_stream_place *last = &mark->place;
    bool same_stream =
        last->stream == place->stream &&
        (place->stream != cudaStreamPerThread || pthread_equal(last->thread, place->thread));
    if (!mark->set || same_stream || (place->capturing && last->capture != place->capture))
        return SBN_OK;
    return sbn_cuda_status(cudaStreamWaitEvent(place->stream, mark->event, 0),
                           "order two CUDA streams");
}

static sbn_status set_mark(struct sbn_stream_mark *mark, const struct sbn_stream_place *place)
{
    mark->set = true;
    mark->place = *place;
    return sbn_cuda_status(cudaEventRecord(mark->event, place->stream), "record a CUDA event");
}

static void warn_worker(syncbn_group *group, const struct sbn_stream_place *place)
{
    struct sbn_segment *segment = group->segment;
    if (place->capturing) {
        sbn_expect_replays(segment, group->doorbell);
        return;
    }
    uint64_t posted = sbn_load(&segment->rank.posted);
    uint64_t latest = segment->rank.enqueued > posted ? segment->rank.enqueued : posted;
    sbn_expect_post(segment, latest + 1, group->doorbell);
}

/* Whatever the wait comes to, the kernels after it find the same in the segment. */
static sbn_status wait_on_host(syncbn_group *group, const struct sbn_cuda_call *call,
                               cudaStream_t stream)
{
    if (sbn_cuda_status(cudaStreamSynchronize(stream), "wait for the CUDA stream"))
        return SBN_ERR_CUDA;
    sbn_exchange_await(group, sbn_load(&group->segment->rank.posted), sbn_exchange_deadline(group));
    return sbn_cuda_status(sbn_cuda_collect(call, stream), "launch a CUDA kernel");
}

static sbn_status enqueue(syncbn_group *group, const struct sbn_layer_call *described,
                          cudaStream_t stream)
{
    struct sbn_gpu *gpu = group->gpu;
    const struct sbn_layer *layer = &described->layer;
    struct sbn_stream_place place;
    if (sbn_locate_stream(stream, &place))
        return SBN_ERR_CUDA;
    struct sbn_stream_mark *mark = place.capturing ? &gpu->captured : &gpu->queued;
    struct sbn_cuda_call call = {
        .layer = *layer,
        .plan = sbn_cuda_make_plan(&layer->tensors, gpu->multiprocessors, true),
        .workspace = gpu->workspace,
        .segment = gpu->segment,
        .request = described->request,
        .patience_ns = group->join.timeout_ns + SBN_GRACE,
        .polls = place.capturing || sbn_load(&group->segment->worker.gpu_use) == SBN_GPU_EXCLUSIVE,
    };
    if (!layer->backward && layer->tensors.count > 0)
        call.probes = sbn_choose_probes(&layer->tensors);
    if (layer->training)
        warn_worker(group, &place);

    if (follow_mark(mark, &place) || launch_reduce(&call, stream) ||
        (layer->training && !call.polls && wait_on_host(group, &call, stream)) ||
        launch_transform(&call, stream))
        return SBN_ERR_CUDA;
    return set_mark(mark, &place);
}

sbn_status sbn_gpu_run(syncbn_group *group, const struct sbn_layer_call *call, void *stream)
{
    if (!uses_workspace(group, &call->layer))
        return evaluate_alone(&call->layer, stream);
    /* A broken group still gets its kernels, which write NaN. */
    if (enqueue(group, call, stream))
        return sbn_group_break(group);
    return call->layer.training ? sbn_group_failure(group) : SBN_OK;
}
