/* How the daemon itself is doing. No job, however stuck, has a say in it. */
#pragma once

#include "daemon/syncbnd/server.h"

/* Whether a new group would be served. If not, `why` says so. */
bool condition_is_ready(const struct server *server, uint64_t now, struct sbn_error *why);

/* Whether anything is amiss that does not keep it from serving. `what` names no user's group. */
bool condition_is_degraded(const struct server *server, uint64_t now, struct sbn_error *what);

/* The groups that have run, and now wait for another node or a link. */
int condition_count_held_up(const struct server *server);
