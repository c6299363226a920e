/* Keeps the board's figures. It reads no clock of its own, and allocates nothing. */
#pragma once

#include "daemon/worker/hub.h"

/* Before the replies, which may be the last thing that a rank lives to see. `total` is the whole
 * group's, and unfinished. Returns whether the daemon has news. */
bool tally_values(const struct hub *hub, const struct partial *total);

/* After the replies, and before the hub looks for the next posts. */
void tally_times(const struct hub *hub, uint64_t now);
