#include "daemon/syncbnd/condition.h"

#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/quota.h"

#include <utlist.h>

/* A node that is not ready gets no jobs, and so no chance to show that it is well again. */
#define TROUBLE_FADES (60 * SBN_SECOND)

static bool is_recent(uint64_t then, uint64_t now)
{
    return then && now < then + TROUBLE_FADES;
}

bool condition_is_ready(const struct server *server, uint64_t now, struct sbn_error *why)
{
    int connections;
    const struct connection *connection;
    DL_COUNT(server->connections, connection, connections);
    if (quota_exceeds_descriptors(connections + 1))
        sbn_error_set(why, SBN_ERR_LIMIT,
                      "the daemon's %d connections are near its limit of open files", connections);
    else if (is_recent(server->totals.failed_start_at, now))
        sbn_error_set(why, SBN_ERR_DAEMON, "the last worker did not start; see the daemon's log");
    else
        return true;
    return false;
}

int condition_count_held_up(const struct server *server)
{
    int count = 0;
    const struct group *group;
    DL_FOREACH (server->groups, group)
        count += group->has_run && group->state != GROUP_ENDED && group->notice.status;
    return count;
}

bool condition_is_degraded(const struct server *server, uint64_t now, struct sbn_error *what)
{
    const struct totals *totals = &server->totals;
    int held_up = condition_count_held_up(server);
    if (held_up)
        sbn_error_set(what, SBN_ERR_NETWORK,
                      "%d running %s held up by a node or a link; see `syncbnctl status`", held_up,
                      held_up == 1 ? "group is" : "groups are");
    else if (is_recent(totals->crashed_at[totals->crashes % CRASHES_KEPT], now))
        sbn_error_set(what, SBN_ERR_DAEMON,
                      "%d workers have died within a minute; see the daemon's log", CRASHES_KEPT);
    else
        return !condition_is_ready(server, now, what);
    return true;
}
