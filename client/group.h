/* A rank's handle on its group. */
#pragma once

#include "client/crowding.h"
#include "client/error.h"
#include "proto/backoff.h"
#include "proto/clock.h"
#include "proto/endpoint.h"
#include "proto/segment.h"

#include <pthread.h>

/* The daemon enforces the timeout, since it knows whom to name. A rank waits this much longer, in
 * case the daemon itself is stuck. */
#define SBN_GRACE (1 * SBN_SECOND)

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
        bool leaving, dismissed; /* writer: the thread that leaves */
        pthread_mutex_t notice_lock;
        struct sbn_error notice; /* what holds the group up, if anything is known to */
    } session;

    struct {
        enum sbn_operation operation; /* 0 unless an exchange is posted and not yet waited for */
        uint32_t channels;
        uint64_t sequence;
        uint64_t deadline;
    } pending;
    int node_ranks; /* on this rank's node */
    struct sbn_crowding crowding;
    struct sbn_backoff backoff;

    bool abandoned;           /* set once, by any thread */
    struct sbn_error failure; /* the first that a call returned */

    bool inherited;
    syncbn_group *next; /* among this process's groups */
};

/* Joins, with arguments that are not yet checked. The options' timeout is in `join`. */
sbn_status sbn_group_join(syncbn_group **result, const struct sbn_join *join,
                          const syncbn_options *options);

/* Whether calls may use the group at all. */
sbn_status sbn_group_usable(const syncbn_group *group);

/* Gives the group up, unless it is broken already. Any thread. */
void sbn_group_abandon(syncbn_group *group, const struct sbn_error *why);

/* The group's failure so far, if any. Does not wait. */
sbn_status sbn_group_failure(syncbn_group *group);

/* Gives the group up because of this thread's last error, and returns the group's first failure. */
sbn_status sbn_group_break(syncbn_group *group);

/* The same, because a reply is overdue. */
sbn_status sbn_group_time_out(syncbn_group *group);

/* How long a caller's thread may wait before it asks the next. */
uint64_t sbn_group_next_look(const syncbn_group *group, uint64_t deadline);
sbn_status sbn_group_check_interrupt(const syncbn_group *group, struct sbn_error *error);
