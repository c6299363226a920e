/* Simulated streams. Each is a thread that works through its queue behind the host. */
#pragma once

#include "tests/sim/kernel.h"

#include <pthread.h>

struct sim_event {
    int device;
    uint64_t recorded, reached;
    struct sim_graph *capture; /* in which it was last recorded, if any */
    struct sim_event *next;
};

struct sim_node {
    enum { SIM_KERNEL, SIM_COPY, SIM_FILL, SIM_CALL, SIM_RECORD, SIM_WAIT } kind;
    struct sim_kernel kernel;
    void (*function)(void *); /* of `to` */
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
    enum cudaStreamCaptureMode mode;
    struct sim_node *nodes;
    int owners;
};

struct sim_stream {
    int device;
    bool started, destroyed;
    struct sim_node *queue; /* the head stays until it is done */
    struct sim_graph *capture;
    struct sim_node *last_captured;
    struct sim_stream *next;
};

/* Zeroed. It aborts on failure. */
void *sim_allocate(size_t size);

/* A call of the runtime that adds a copy of `model` to a stream, or to its capture. */
cudaError_t sim_enqueue(cudaStream_t stream, const struct sim_node *model);

/* An error if a capture forbids this thread to wait or allocate. */
cudaError_t sim_refuse_during_capture(void);

/* Called with true before a thread of the host waits, and with false afterwards. May be NULL. */
extern void (*sim_around_waits)(bool begins);

/* The rest needs the lock. */
extern pthread_mutex_t sim_lock;
extern struct sim_stream *sim_streams;

static inline void sim_unlock(const int *held)
{
    pthread_mutex_unlock(&sim_lock);
}
#define SIM_HOLD_LOCK                                                                              \
    __attribute__((cleanup(sim_unlock), unused)) const int held = pthread_mutex_lock(&sim_lock)

/* Begins a call in the current context, and turns a default stream's handle into that stream. */
struct sim_stream *sim_resolve(cudaStream_t stream);

void sim_append(struct sim_stream *stream, const struct sim_node *model);
