/* The state of a group on this node, and each event that changes it. */
#pragma once

#include "daemon/node/group.h"

/* Takes the segment if it succeeds. */
sbn_status lifecycle_join(struct node *node, struct client *client, const struct sbn_join *join,
                          int segment, struct sbn_error *error);

/* For the coordinator's START, RUN and END. */
void lifecycle_start(struct group *group, const struct cluster_message *start, uint64_t now);
void lifecycle_run(struct group *group);
void lifecycle_stop(struct group *group, enum end_kind kind, const struct sbn_error *why);

/* Ends the group on all nodes. */
void lifecycle_give_up(struct group *group, const struct sbn_error *why);

/* Keeps the coordinator up to date with the ranks and the worker. `is_awaited` means that the
 * worker is needed now. Returns when to call it again. */
uint64_t lifecycle_tick(struct group *group, bool is_awaited, uint64_t now);
