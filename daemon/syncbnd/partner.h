/* `syncbnctl health --peer` needs a rank on this node to exchange with. When such a probe comes to
 * this daemon as its coordinator, the daemon runs syncbnctl as that rank. */
#pragma once

#include "daemon/syncbnd/server.h"

/* Returns false if the seat is a probe's and has been refused. */
bool partner_provide(struct server *server, struct peer *from, const struct dispatch *dispatch);

/* Kills them. The loop frees the rest. */
void partners_stop(struct server *server);
