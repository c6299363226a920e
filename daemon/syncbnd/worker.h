/* A group's worker process, from the daemon's side. */
#pragma once

#include "daemon/syncbnd/group.h"

struct worker_events {
    void (*ready)(struct group *group, int doorbell); /* the descriptor is only lent */
    void (*ended)(struct group *group, const struct sbn_error *why);
};

/* Starts a worker on the members' segments. Returns NULL on failure. */
struct worker *worker_start(struct group *group, struct worker_events events,
                            struct sbn_error *error);

/* The board outlasts the process. */
const struct board *worker_board(const struct worker *worker);

/* 0 once the process has ended. */
int worker_pid(const struct worker *worker);

/* The failure that the worker has published, if any. */
sbn_status worker_verdict(const struct worker *worker, struct sbn_error *failure);

void worker_tell_departure(struct worker *worker, int rank, enum departure departure);

/* Ends the process. No event follows, and the loop frees the rest. */
void worker_release(struct worker *worker);
