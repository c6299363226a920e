/* A group's life in the daemon.
 *
 *   forming   ranks join; a death or a timeout fails those who have
 *   starting  all are there, and the worker is mapping their segments
 *   running   the worker serves them, and judges departures and timeouts
 *   failed    the worker has ended; the group stays on show until its ranks go
 *
 * A group ends with its last member. Once a rank has gone, its id can start a new group. */
#pragma once

#include "daemon/syncbnd/connection.h"
#include "proto/message.h"

enum group_state { GROUP_FORMING, GROUP_STARTING, GROUP_RUNNING, GROUP_FAILED };

struct member {
    bool joined;
    pid_t pid;
    uid_t uid;
    enum departure departure;
    struct connection *connection; /* NULL before it joins and after it departs */
};

struct group {
    struct server *server;
    struct group *prev, *next;
    char id[SBN_ID_MAX];
    char name[SBN_GROUP_NAME_SIZE];
    enum group_state state;
    uint64_t created_at;
    uv_timer_t stall_warning;
    struct worker *worker;         /* NULL while forming, or if it could not start */
    struct sbn_error last_refusal; /* often the reason why a group does not form */
    struct sbn_error failure;
    int present;
    int size;
    struct member members[];
};

/* Makes the connection a member. If its group then fails at once, the connection hears of it. */
sbn_status group_add(struct connection *connection, const struct sbn_join *join,
                     struct sbn_error *error);

void group_remove(struct connection *connection, enum departure departure);

/* A member's timeout has run out before it was admitted. */
void group_time_out(struct connection *connection);

void groups_fail_all(struct server *server, const struct sbn_error *failure);
