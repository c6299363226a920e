/* The ranks' waits. Each rank keeps its own time, and reports it while it runs and waits. The node
 * passes that on, and ends a wait itself only if the coordinator cannot. */
#pragma once

#include "daemon/node/group.h"

void wait_take_report(struct rank *rank, const struct sbn_wait *wait, uint64_t now);

/* Whether the worker is needed now: a running rank of this node waits for a reply or to leave, none
 * is left, or a generation is starting. */
bool wait_is_live(const struct group *group, uint64_t now);

/* For the coordinator's GET_LOCATION, and the rank's answer. */
void wait_ask_location(struct group *group, const struct location *location);
void wait_pass_location(struct rank *rank, const char *text);
