/* A rank's handle on its group. */
#pragma once

#include "client/layer_arguments.h"
#include "client/stopwatch.h"
#include "proto/endpoint.h"
#include "proto/polling.h"
#include "proto/segment.h"
#include "proto/timeout.h"

#include <pthread.h>

/* The calls that have two halves. */
enum sbn_posted { SBN_NOTHING_POSTED, SBN_REDUCE_POSTED, SBN_SUM_POSTED, SBN_BACKWARD_POSTED };

struct syncbn_group {
    struct sbn_join join; /* what it tells each daemon that it meets */
    bool (*interrupted)(void *context);
    void *context;

    /* Owned by the group. In a forked child the descriptors are closed and the mapping is absent.
     * They keep their numbers when the daemon is replaced. */
    struct sbn_endpoint daemon;
    struct sbn_segment *segment;
    int segment_file;
    int doorbell;
    struct sbn_gpu *gpu; /* NULL until the first CUDA call */

    /* See client/session.h. */
    struct {
        pthread_t watcher;
        bool leaving, must_stop; /* writer: the thread that leaves */

        /* Writer: the thread that joins, and then the watcher. */
        struct sbn_stopwatch stopwatch;
        struct sbn_error notice; /* what holds the group up, if anything is known to */
        bool is_connected, has_answered;
        uint64_t accepted_at; /* the clock's running time when a daemon was last there */
    } session;

    /* See client/location.h. */
    struct {
        pthread_mutex_t lock; /* held during the callback */
        syncbn_locator locate;
        void *context;
        pthread_t thread;
        bool has_thread;
    } location;

    struct {
        enum sbn_posted call; /* that has yet to be waited for */
        uint32_t channels;
        uint64_t sequence;
        struct sbn_layer_call backward;
    } pending;
    struct sbn_rank_polling polling;

    bool abandoned;           /* set once, by any thread */
    struct sbn_error failure; /* the first that a call returned */

    bool inherited;
    syncbn_group *next; /* among this process's groups */
};
