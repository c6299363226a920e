/* What one user may hold of the daemon, so that others are still served. */
#pragma once

#include "daemon/syncbnd/connection.h"

/* Whether so many would take more than 7/8 of the daemon's descriptors. */
bool quota_exceeds_descriptors(uint64_t connections);

sbn_status quota_check_connection(const struct connection *newcomer, struct sbn_error *error);
sbn_status quota_check_join(const struct connection *newcomer, const struct sbn_join *join,
                            struct sbn_error *error);
