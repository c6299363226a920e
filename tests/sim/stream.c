#include "tests/sim/stream.h"

#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

struct sim_event {
    uint64_t recorded, reached;
    struct sim_graph *capture; /* in which it was last recorded, if any */
    struct sim_event *next;
};

struct sim_node {
    enum { KERNEL, COPY, FILL, RECORD, WAIT } kind;
    struct sim_kernel kernel;
    void *to;
    const void *from;
    size_t size;
    int value;
    struct sim_event *event;
    uint64_t generation;
    struct sim_node *prev, *next;
    _Alignas(16) char parameter[SIM_MAX_PARAMETER_BYTES];
};

/* A capture records its streams' work in the order of the calls, and a replay keeps that order. */
struct sim_graph {
    unsigned long long id;
    struct sim_node *nodes;
    int owners;
};

struct sim_stream {
    pthread_t thread;
    struct sim_node *queue; /* the head stays until it is done */
    struct sim_graph *capture;
    bool destroyed;
    struct sim_stream *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct sim_stream *streams, *default_stream;
static struct sim_event *events; /* kept for good, since queued work may outlive a destroyed one */
static int captures_open;

static void unlock(const int *held)
{
    pthread_mutex_unlock(&lock);
}
#define HOLD_LOCK                                                                                  \
    __attribute__((cleanup(unlock), unused)) const int held = pthread_mutex_lock(&lock)

static void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        err(EXIT_FAILURE, "simulator");
    return memory;
}

static void perform(const struct sim_node *node)
{
    if (node->kind == RECORD && node->event->reached < node->generation)
        node->event->reached = node->generation;
    while (node->kind == WAIT && node->event->reached < node->generation)
        pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    if (node->kind == KERNEL)
        sim_run_kernel(&node->kernel, node->parameter);
    else if (node->kind == COPY)
        memcpy(node->to, node->from, node->size);
    else if (node->kind == FILL)
        memset(node->to, node->value, node->size);
    pthread_mutex_lock(&lock);
}

static void *work(void *argument)
{
    struct sim_stream *stream = argument;
    HOLD_LOCK;
    while (stream->queue || !stream->destroyed) {
        struct sim_node *node = stream->queue;
        if (!node) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        perform(node);
        DL_DELETE(stream->queue, node);
        free(node);
        pthread_cond_broadcast(&changed);
    }
    return NULL;
}

static struct sim_stream *create_stream(void)
{
    struct sim_stream *stream = allocate(sizeof *stream);
    LL_PREPEND(streams, stream);
    if (pthread_create(&stream->thread, NULL, work, stream) != 0)
        errx(EXIT_FAILURE, "simulator: cannot start a stream");
    pthread_detach(stream->thread);
    return stream;
}

static struct sim_stream *resolve(cudaStream_t stream)
{
    if (!stream && !default_stream)
        default_stream = create_stream();
    if (stream && stream->destroyed)
        errx(EXIT_FAILURE, "simulator: a destroyed stream was used");
    return stream ? stream : default_stream;
}

static cudaError_t enqueue(struct sim_stream *stream, const struct sim_node *model)
{
    struct sim_node *node = allocate(sizeof *node);
    *node = *model;
    struct sim_node **list = stream->capture ? &stream->capture->nodes : &stream->queue;
    DL_APPEND(*list, node);
    pthread_cond_broadcast(&changed);
    return cudaSuccess;
}

cudaError_t sim_refuse_during_capture(void)
{
    HOLD_LOCK;
    return captures_open ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t sim_launch(const struct sim_kernel *kernel, const void *parameter, size_t size,
                       cudaStream_t stream)
{
    if (kernel->blocks == 0 || kernel->threads == 0 || kernel->threads > SIM_MAX_THREADS)
        return cudaErrorInvalidConfiguration;
    struct sim_node node = {.kind = KERNEL, .kernel = *kernel};
    memcpy(node.parameter, parameter, size);
    HOLD_LOCK;
    return enqueue(resolve(stream), &node);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    HOLD_LOCK;
    return enqueue(resolve(stream),
                   &(struct sim_node){.kind = COPY, .to = to, .from = from, .size = size});
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream)
{
    HOLD_LOCK;
    return enqueue(resolve(stream),
                   &(struct sim_node){.kind = FILL, .to = to, .value = value, .size = size});
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    /* No stream here waits for the default one. */
    if (flags != cudaStreamNonBlocking)
        return cudaErrorInvalidValue;
    HOLD_LOCK;
    *stream = create_stream();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    HOLD_LOCK;
    resolve(stream)->destroyed = true;
    pthread_cond_broadcast(&changed);
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    HOLD_LOCK;
    return resolve(stream)->queue ? cudaErrorNotReady : cudaSuccess;
}

static cudaError_t drain(const struct sim_stream *stream)
{
    if (stream->capture)
        return cudaErrorStreamCaptureUnsupported;
    while (stream->queue)
        pthread_cond_wait(&changed, &lock);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    HOLD_LOCK;
    return drain(resolve(stream));
}

cudaError_t cudaDeviceSynchronize(void)
{
    HOLD_LOCK;
    cudaError_t result = cudaSuccess;
    for (const struct sim_stream *stream = streams; stream && !result; stream = stream->next)
        result = drain(stream);
    return result;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    HOLD_LOCK;
    *event = allocate(sizeof **event);
    LL_PREPEND(events, *event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    return event ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    HOLD_LOCK;
    stream = resolve(stream);
    event->capture = stream->capture;
    if (stream->capture)
        return cudaSuccess;
    return enqueue(stream, &(struct sim_node){
                               .kind = RECORD, .event = event, .generation = ++event->recorded});
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    HOLD_LOCK;
    stream = resolve(stream);
    if (stream->capture)
        return stream->capture == event->capture ? cudaSuccess : cudaErrorStreamCaptureIsolation;
    if (!event->capture)
        return enqueue(stream, &(struct sim_node){
                                   .kind = WAIT, .event = event, .generation = event->recorded});
    if (!captures_open)
        return cudaErrorInvalidValue;
    stream->capture = event->capture;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    HOLD_LOCK;
    if (event->capture)
        return cudaErrorInvalidValue;
    for (uint64_t generation = event->recorded; event->reached < generation;)
        pthread_cond_wait(&changed, &lock);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    static unsigned long long captures_begun;
    HOLD_LOCK;
    if (!stream || stream->capture)
        return cudaErrorStreamCaptureUnsupported;
    stream->capture = allocate(sizeof *stream->capture);
    *stream->capture = (struct sim_graph){.id = ++captures_begun, .owners = 1};
    captures_open++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    HOLD_LOCK;
    *graph = resolve(stream)->capture;
    if (!*graph)
        return cudaErrorInvalidValue;
    for (struct sim_stream *member = streams; member; member = member->next)
        if (member->capture == *graph)
            member->capture = NULL;
    captures_open--;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, void *graph, void *dependencies,
                                     void *edges, size_t *count)
{
    HOLD_LOCK;
    const struct sim_graph *capture = resolve(stream)->capture;
    *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (capture)
        *id = capture->id;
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
    HOLD_LOCK;
    const struct sim_node *node;
    DL_FOREACH (exec->nodes, node)
        enqueue(resolve(stream), node);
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
