/* The daemon's status, as JSON. */
#pragma once

#include "daemon/syncbnd/server.h"

/* Returns a memory file that the caller owns, or -1. A user sees the details of only those groups
 * that they have a rank in; root and the daemon's own user see all. */
int report_write(struct server *server, uid_t reader);
