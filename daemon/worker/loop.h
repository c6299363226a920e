/* The worker's one loop, which owns progress and deadlines. */
#pragma once

#include "daemon/worker/hub.h"

/* Serves exchanges until the group fails, or the daemon goes. Ranks see the latter for themselves.
 */
void loop_run(struct hub *hub);
