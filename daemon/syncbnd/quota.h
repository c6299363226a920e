/* What one user may hold of the daemon, so that others are still served. */
#pragma once

#include "daemon/syncbnd/connection.h"

sbn_status quota_check_connection(const struct connection *newcomer, struct sbn_error *error);
sbn_status quota_check_join(const struct connection *newcomer, const struct sbn_join *join,
                            struct sbn_error *error);
