/* Waiting for a group's CUDA work, and for no other work on its device. */
#pragma once

#include "client/group.h"

/* Waits until no kernel of the group is queued or running. An interruption or a CUDA error ends the
 * wait and the group, and only then does it fail. */
sbn_status sbn_drain(syncbn_group *group);

/* As syncbn_leave_at_exit says. It always ends, even behind a collective that nobody will match. */
void sbn_drain_at_exit(syncbn_group *group, int exit_status);
