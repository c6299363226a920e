/* When a worker tells the coordinator about an exchange, and what.
 *
 * Normally it says nothing. It reports when it is concerned: a rank has gone or erred, the requests
 * do not fit together, or a wait is getting long. The coordinator then has every node report on
 * that exchange, and judges it with the whole group in view. */
#pragma once

#include "daemon/worker/hub.h"

/* Start it from zeros. */
struct reporter {
    bool outdated; /* the hub has changed since the last report */
    bool owes_an_end;
    uint64_t concerned_at, watched; /* exchanges */
};

/* Puts a report on the board if one is due, and returns whether it did. `unfit` means that the
 * exchange cannot complete. */
bool reporter_update(struct reporter *reporter, const struct hub *hub, bool unfit, uint64_t now);

/* When a report will be due even if nothing changes. */
uint64_t reporter_deadline(const struct reporter *reporter, const struct hub *hub);
