/* A rank's connection to its node's daemon, whichever process that is at the time.
 *
 * The rank offers its segment and waits for the whole group. From then on a thread sleeps on the
 * socket. If the group fails, it ends this rank's waits. If the daemon goes, it offers the same
 * segment to the next one; meanwhile an exchange only takes longer, and its timeout runs. */
#pragma once

#include "client/group.h"

/* Returns when the group has formed, with the thread running. */
sbn_status sbn_session_begin(syncbn_group *group, const char *socket);

/* Asks to leave, and stops the thread, unless that is done. */
void sbn_session_end(syncbn_group *group);
