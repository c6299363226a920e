#include "tests/sim/stream.h"

#include "tests/sim/device.h"

#include <utlist.h>

pthread_mutex_t sim_lock = PTHREAD_MUTEX_INITIALIZER;
struct sim_stream *sim_streams;
void (*sim_around_waits)(bool begins);

static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct sim_stream *default_streams[SIM_MAX_DEVICES];
static struct sim_event *events; /* kept for good, since queued work may outlive a destroyed one */

void *sim_allocate(size_t size)
{
    void *memory = calloc(1, size);
    SIM_REQUIRE(memory);
    return memory;
}

static void perform(const struct sim_node *node)
{
    if (node->kind == SIM_RECORD && node->event->reached < node->generation)
        node->event->reached = node->generation;
    while (node->kind == SIM_WAIT && node->event->reached < node->generation)
        pthread_cond_wait(&changed, &sim_lock);
    pthread_mutex_unlock(&sim_lock);
    if (node->kind == SIM_KERNEL)
        sim_run_kernel(&node->kernel, node->parameter);
    else if (node->kind == SIM_COPY)
        memcpy(node->to, node->from, node->size);
    else if (node->kind == SIM_FILL)
        memset(node->to, node->value, node->size);
    else if (node->kind == SIM_CALL)
        node->function(node->to);
    pthread_mutex_lock(&sim_lock);
}

static void *work(void *argument)
{
    struct sim_stream *stream = argument;
    sim_context = stream->device;
    pthread_mutex_lock(&sim_lock);
    while (stream->queue || !stream->destroyed) {
        struct sim_node *node = stream->queue;
        if (!node) {
            pthread_cond_wait(&changed, &sim_lock);
            continue;
        }
        perform(node);
        DL_DELETE(stream->queue, node);
        free(node);
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&sim_lock);
    return NULL;
}

static struct sim_stream *create_stream(int device)
{
    struct sim_stream *stream = sim_allocate(sizeof *stream);
    stream->device = device;
    LL_PREPEND(sim_streams, stream);
    return stream;
}

struct sim_stream *sim_resolve(cudaStream_t stream)
{
    int device = sim_begin_call_in_context();
    if ((uintptr_t)stream > (uintptr_t)cudaStreamPerThread) {
        SIM_REQUIRE(!stream->destroyed);
        return stream;
    }
    if (!default_streams[device])
        default_streams[device] = create_stream(device);
    return default_streams[device];
}

void sim_append(struct sim_stream *stream, const struct sim_node *model)
{
    struct sim_node *node = sim_allocate(sizeof *node);
    *node = *model;
    if (stream->capture) {
        DL_APPEND(stream->capture->nodes, node);
        stream->last_captured = node;
        return;
    }
    if (node->kind == SIM_RECORD)
        node->generation = ++node->event->recorded;
    DL_APPEND(stream->queue, node);
    pthread_cond_broadcast(&changed);
    /* Only now, since PyTorch makes streams by the hundred. */
    pthread_t thread;
    if (!stream->started)
        SIM_REQUIRE(!pthread_create(&thread, NULL, work, stream) && !pthread_detach(thread));
    stream->started = true;
}

cudaError_t sim_enqueue(cudaStream_t stream, const struct sim_node *model)
{
    SIM_HOLD_LOCK;
    stream = sim_resolve(stream);
    if (model->kind == SIM_KERNEL && stream->device != sim_context)
        return cudaErrorInvalidResourceHandle;
    sim_append(stream, model);
    return cudaSuccess;
}

cudaError_t sim_launch(const struct sim_kernel *kernel, const void *parameter, size_t size,
                       cudaStream_t stream)
{
    if (kernel->blocks == 0 || kernel->threads == 0 || kernel->threads > SIM_MAX_THREADS)
        return cudaErrorInvalidConfiguration;
    struct sim_node node = {.kind = SIM_KERNEL, .kernel = *kernel};
    memcpy(node.parameter, parameter, size);
    return sim_enqueue(stream, &node);
}

cudaError_t sim_load_kernel(void)
{
    sim_begin_call_in_context();
    return sim_is_set_to("CUDA_SIM", "old-gpu") ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void *), void *argument)
{
    return sim_enqueue(stream,
                       &(struct sim_node){.kind = SIM_CALL, .function = function, .to = argument});
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    /* No stream here waits for the default one. */
    if (flags != cudaStreamNonBlocking)
        return cudaErrorInvalidValue;
    SIM_HOLD_LOCK;
    *stream = create_stream(sim_begin_call_in_context());
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    SIM_HOLD_LOCK;
    sim_resolve(stream)->destroyed = true;
    pthread_cond_broadcast(&changed);
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    SIM_HOLD_LOCK;
    return sim_resolve(stream)->queue ? cudaErrorNotReady : cudaSuccess;
}

/* `has_come` is asked under the lock. */
static cudaError_t wait_until(bool (*has_come)(void *subject), void *subject)
{
    if (sim_refuse_during_capture())
        return cudaErrorStreamCaptureUnsupported;
    if (sim_around_waits)
        sim_around_waits(true);
    pthread_mutex_lock(&sim_lock);
    while (!has_come(subject))
        pthread_cond_wait(&changed, &sim_lock);
    pthread_mutex_unlock(&sim_lock);
    if (sim_around_waits)
        sim_around_waits(false);
    return cudaSuccess;
}

static bool stream_is_idle(void *stream)
{
    return !sim_resolve(stream)->queue;
}

static bool device_is_idle(void *unused)
{
    int device = sim_begin_call_in_context();
    for (const struct sim_stream *stream = sim_streams; stream; stream = stream->next)
        if (stream->device == device && stream->queue)
            return false;
    return true;
}

static bool event_is_reached(void *subject)
{
    const struct sim_event *event = subject;
    sim_begin_call_in_context();
    return event->reached == event->recorded;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    return wait_until(stream_is_idle, stream);
}

cudaError_t cudaDeviceSynchronize(void)
{
    return wait_until(device_is_idle, NULL);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    return event->capture ? cudaErrorInvalidValue : wait_until(event_is_reached, event);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    if (event->capture || sim_refuse_during_capture())
        return cudaErrorStreamCaptureUnsupported;
    SIM_HOLD_LOCK;
    return event_is_reached(event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    SIM_HOLD_LOCK;
    *event = sim_allocate(sizeof **event);
    (*event)->device = sim_begin_call_in_context();
    LL_PREPEND(events, *event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    sim_begin_call_in_context();
    return event ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    SIM_HOLD_LOCK;
    stream = sim_resolve(stream);
    if (event->device != stream->device)
        return cudaErrorInvalidResourceHandle;
    event->capture = stream->capture;
    if (!stream->capture)
        sim_append(stream, &(struct sim_node){.kind = SIM_RECORD, .event = event});
    return cudaSuccess;
}

static bool is_being_captured(const struct sim_graph *graph)
{
    const struct sim_stream *member;
    LL_SEARCH_SCALAR(sim_streams, member, capture, graph);
    return member;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    SIM_HOLD_LOCK;
    stream = sim_resolve(stream);
    if (stream->capture)
        return stream->capture == event->capture ? cudaSuccess : cudaErrorStreamCaptureIsolation;
    if (event->capture && !is_being_captured(event->capture))
        return cudaErrorInvalidValue;
    stream->capture = event->capture;
    if (!stream->capture)
        sim_append(stream, &(struct sim_node){
                               .kind = SIM_WAIT, .event = event, .generation = event->recorded});
    return cudaSuccess;
}
