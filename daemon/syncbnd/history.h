/* The groups that have lately ended on this node, and why. It lasts as long as the daemon. */
#pragma once

#include "daemon/common/epoch.h"
#include "daemon/common/figures.h"
#include "proto/id.h"

#include <sys/types.h>

struct group;
struct server;

struct epitaph {
    struct epitaph *prev, *next; /* the latest first */
    char name[SBN_GROUP_NAME_SIZE];
    int size;
    uint64_t exchanges, ended_at;
    struct sbn_error reason; /* its status is SBN_OK unless the group failed */
    struct non_finite non_finite[DIRECTIONS];
    char non_finite_hosts[DIRECTIONS][HOST_NAME_SIZE];
    int user_count;
    uid_t users[SBN_MAX_NODE_RANKS];
};

/* For a group that is about to be forgotten. Probes leave no trace. */
void history_add(const struct group *group, uint64_t now);

void history_clear(struct server *server);
