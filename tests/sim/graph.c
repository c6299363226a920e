/* Simulated captures and graphs. */
#include "tests/sim/device.h"
#include "tests/sim/stream.h"

#include <utlist.h>

static int global_captures;
static __thread int own_captures;
static __thread enum cudaStreamCaptureMode own_mode;

cudaError_t sim_refuse_during_capture(void)
{
    SIM_HOLD_LOCK;
    int captures = own_captures + (own_mode == cudaStreamCaptureModeGlobal ? global_captures : 0);
    return captures && own_mode != cudaStreamCaptureModeRelaxed ? cudaErrorStreamCaptureUnsupported
                                                                : cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    sim_begin_call();
    enum cudaStreamCaptureMode before = own_mode;
    own_mode = *mode;
    *mode = before;
    return cudaSuccess;
}

static void count_capture(const struct sim_graph *graph, int change)
{
    global_captures += graph->mode == cudaStreamCaptureModeGlobal ? change : 0;
    own_captures += graph->mode == cudaStreamCaptureModeRelaxed ? 0 : change;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    static unsigned long long captures_begun;
    SIM_HOLD_LOCK;
    if (sim_resolve(stream) != stream || stream->capture)
        return cudaErrorStreamCaptureUnsupported;
    stream->capture = sim_allocate(sizeof *stream->capture);
    *stream->capture = (struct sim_graph){.id = ++captures_begun, .mode = mode, .owners = 1};
    count_capture(stream->capture, 1);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    SIM_HOLD_LOCK;
    *graph = sim_resolve(stream)->capture;
    if (!*graph)
        return cudaErrorInvalidValue;
    for (struct sim_stream *member = sim_streams; member; member = member->next) {
        if (member->capture == *graph) {
            member->capture = NULL;
            member->last_captured = NULL;
        }
    }
    count_capture(*graph, -1);
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, const void **edges,
                                     size_t *count)
{
    SIM_HOLD_LOCK;
    stream = sim_resolve(stream);
    *status = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (!stream->capture)
        return cudaSuccess;
    if (id)
        *id = stream->capture->id;
    if (graph)
        *graph = stream->capture;
    if (dependencies)
        *dependencies = &stream->last_captured;
    if (count)
        *count = stream->last_captured != NULL;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

/* A node that was added by hand runs as early as its one dependency allows. */
cudaError_t cudaGraphAddDependencies(cudaGraph_t graph, const cudaGraphNode_t *from,
                                     const cudaGraphNode_t *to, const void *edges, size_t count)
{
    SIM_HOLD_LOCK;
    SIM_REQUIRE(count == 1 && (*to)->kind == SIM_RECORD && !(*to)->from);
    (*to)->from = *from;
    DL_DELETE(graph->nodes, *to);
    DL_APPEND_ELEM(graph->nodes, *from, *to);
    return cudaSuccess;
}

cudaError_t cudaGraphRemoveDependencies(cudaGraph_t graph, const cudaGraphNode_t *from,
                                        const cudaGraphNode_t *to, const void *edges, size_t count)
{
    SIM_HOLD_LOCK;
    if (count != 1 || (*to)->from != *from)
        return cudaErrorInvalidValue;
    (*to)->from = NULL;
    DL_DELETE(graph->nodes, *to);
    DL_PREPEND(graph->nodes, *to);
    return cudaSuccess;
}

cudaError_t cudaGraphAddEventRecordNode(cudaGraphNode_t *node, cudaGraph_t graph,
                                        const cudaGraphNode_t *dependencies, size_t count,
                                        cudaEvent_t event)
{
    SIM_HOLD_LOCK;
    SIM_REQUIRE(count == 0);
    *node = sim_allocate(sizeof **node);
    **node = (struct sim_node){.kind = SIM_RECORD, .event = event};
    DL_PREPEND(graph->nodes, *node);
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
{
    const struct sim_node *node;
    DL_COUNT(graph->nodes, node, *count);
    return nodes ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *exec, cudaGraph_t graph,
                                          unsigned long long flags)
{
    graph->owners++;
    *exec = graph;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t stream)
{
    SIM_HOLD_LOCK;
    stream = sim_resolve(stream);
    const struct sim_node *node;
    DL_FOREACH (exec->nodes, node)
        sim_append(stream, node);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    if (--graph->owners > 0)
        return cudaSuccess;
    struct sim_node *node, *following;
    DL_FOREACH_SAFE (graph->nodes, node, following)
        free(node);
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec)
{
    return cudaGraphDestroy(exec);
}
