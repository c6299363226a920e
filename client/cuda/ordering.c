#include "client/cuda/ordering.h"

#include "kernels/cuda/launch.h"
#include "proto/util/atomic.h"

/* CUDA 13 added an argument. */
#if CUDART_VERSION >= 13000
#define NO_EDGE_DATA NULL,
#else
#define NO_EDGE_DATA
#endif

sbn_status sbn_locate_stream(cudaStream_t stream, struct sbn_stream_place *place)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    *place = (struct sbn_stream_place){.stream = stream, .thread = pthread_self()};
    cudaError_t result =
        cudaStreamGetCaptureInfo(stream, &status, &place->capture, NULL, NULL, NO_EDGE_DATA NULL);
    place->capturing = status != cudaStreamCaptureStatusNone;
    return sbn_cuda_status(result, "use the CUDA stream");
}

static sbn_status create_event(cudaEvent_t *event)
{
    return sbn_cuda_status(cudaEventCreateWithFlags(event, cudaEventDisableTiming),
                           "create a CUDA event");
}

sbn_status sbn_ordering_create(struct sbn_ordering *ordering, const struct sbn_segment *on_host,
                               const struct sbn_segment *on_device)
{
    ordering->on_host = on_host;
    ordering->on_device = on_device;
    if (create_event(&ordering->queued.event) || create_event(&ordering->captured.event))
        return SBN_ERR_CUDA;
    return create_event(&ordering->replayed);
}

void sbn_ordering_destroy(struct sbn_ordering *ordering)
{
    if (ordering->replayed)
        cudaEventDestroy(ordering->replayed);
    if (ordering->captured.event)
        cudaEventDestroy(ordering->captured.event);
    if (ordering->queued.event)
        cudaEventDestroy(ordering->queued.event);
}

/* The latest call that one at `place` has to follow, or NULL. */
static const struct sbn_stream_mark *predecessor(const struct sbn_ordering *ordering,
                                                 const struct sbn_stream_place *place)
{
    const struct sbn_stream_mark *mark = place->capturing ? &ordering->captured : &ordering->queued;
    return mark->set && (!place->capturing || mark->place.capture == place->capture) ? mark : NULL;
}

uint64_t sbn_ordering_next_signal(struct sbn_ordering *ordering,
                                  const struct sbn_stream_place *place)
{
    return place->capturing ? 0 : ++ordering->signals;
}

sbn_status sbn_ordering_begin_call(struct sbn_ordering *ordering,
                                   const struct sbn_stream_place *place)
{
    const struct sbn_stream_mark *last = predecessor(ordering, place);
    if (!last ||
        (last->place.stream == place->stream && (place->stream != cudaStreamPerThread ||
                                                 pthread_equal(last->place.thread, place->thread))))
        return SBN_OK;
    return sbn_cuda_status(last->signal
                               ? sbn_cuda_follow(ordering->on_device, last->signal, place->stream)
                               : cudaStreamWaitEvent(place->stream, last->event, 0),
                           "order two CUDA streams");
}

/* The node is a leaf, so no kernel of the application's waits for it. */
static cudaError_t move_record_node(struct sbn_ordering *ordering,
                                    const struct sbn_stream_place *place)
{
    enum cudaStreamCaptureStatus status;
    cudaGraph_t graph = NULL;
    const cudaGraphNode_t *last = NULL;
    size_t count = 0;
    cudaError_t result =
        cudaStreamGetCaptureInfo(place->stream, &status, NULL, &graph, &last, NO_EDGE_DATA & count);
    if (result != cudaSuccess || count != 1)
        return result != cudaSuccess ? result : cudaErrorInvalidValue;
    cudaGraphNode_t kernel = *last, *node = &ordering->record_node;
    if (predecessor(ordering, place))
        result = cudaGraphRemoveDependencies(graph, &ordering->last_kernel, node, NO_EDGE_DATA 1);
    else
        result = cudaGraphAddEventRecordNode(node, graph, NULL, 0, ordering->replayed);
    ordering->last_kernel = kernel;
    return result != cudaSuccess ? result
                                 : cudaGraphAddDependencies(graph, &kernel, node, NO_EDGE_DATA 1);
}

sbn_status sbn_ordering_end_call(struct sbn_ordering *ordering,
                                 const struct sbn_stream_place *place, uint64_t signal)
{
    if (place->capturing &&
        sbn_cuda_status(move_record_node(ordering, place), "add an event to the CUDA graph"))
        return SBN_ERR_CUDA;
    struct sbn_stream_mark *mark = place->capturing ? &ordering->captured : &ordering->queued;
    mark->set = true;
    mark->place = *place;
    mark->signal = signal;
    return signal ? SBN_OK
                  : sbn_cuda_status(cudaEventRecord(mark->event, place->stream),
                                    "record a CUDA event");
}

sbn_status sbn_ordering_query(struct sbn_ordering *ordering, bool *busy)
{
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    /* After a signal the event is an old one, but it still tells of a fault on the GPU. */
    cudaError_t result =
        ordering->queued.set ? cudaEventQuery(ordering->queued.event) : cudaSuccess;
    if (result == cudaSuccess &&
        sbn_load_seq_cst(&ordering->on_host->rank.gpu_finished) < ordering->queued.signal)
        result = cudaErrorNotReady;
    ordering->queued.set = result != cudaSuccess;
    if (result == cudaSuccess && ordering->captured.set)
        result = cudaEventQuery(ordering->replayed);
    cudaThreadExchangeStreamCaptureMode(&mode);
    *busy = result == cudaErrorNotReady;
    return *busy ? SBN_OK : sbn_cuda_status(result, "wait for the group's CUDA work");
}
