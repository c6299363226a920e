/* A worker process, from the daemon's side. */
#pragma once

#include "daemon/common/board.h"
#include "daemon/syncbnd/server.h"

/* Finds the program, and makes its environment. */
sbn_status workers_prepare(struct server *server, struct sbn_error *error);

/* The descriptors are only lent. It sets *due_at to 0 when the worker has news, or has ended.
 * Returns NULL on failure. */
struct worker *worker_start(struct server *server, const struct assignment *assignment,
                            const int *segments, int doorbell, uint64_t *due_at,
                            struct sbn_error *error);

/* The board outlasts the process. */
struct board *worker_board(const struct worker *worker);
int worker_pid(const struct worker *worker);

/* Tells it to look at the board. */
void worker_nudge(struct worker *worker);

/* NULL while it runs, and then how it ended, as in "was killed by signal 9". */
const char *worker_fate(const struct worker *worker);
bool worker_has_hung_up(const struct worker *worker);
bool worker_is_stopped(const struct worker *worker);

/* Kills the process. The loop frees the rest. */
void worker_release(struct worker *worker);
