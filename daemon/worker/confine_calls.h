/* Keeps a worker from other processes: it cannot signal, trace or start one, reach a Unix socket,
 * or change a file's mode. Each call applies to all threads, and cannot be undone. */
#pragma once

#include "daemon/common/board.h"

/* Leaves the system calls that the worker and its transport need. The others fail. */
sbn_status confine_calls(const struct assignment *assignment, struct sbn_error *error);

/* For kernels without Landlock: no file can be opened or removed any more. */
sbn_status confine_opening(struct sbn_error *error);
