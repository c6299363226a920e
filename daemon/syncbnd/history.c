#include "daemon/syncbnd/group.h"

#include <stdlib.h>
#include <utlist.h>

/* One user's many short jobs must not push out another's failure. */
enum { MOST_FOR_A_USER = 16, MOST = 256 };

static void forget_oldest(struct server *server, uid_t user)
{
    int all = 0, own = 0;
    struct epitaph *epitaph, *next;
    DL_FOREACH_SAFE (server->history, epitaph, next) {
        if ((epitaph->users[0] == user && ++own > MOST_FOR_A_USER) || ++all > MOST) {
            DL_DELETE(server->history, epitaph);
            free(epitaph);
        }
    }
}

static void explain(const struct group *group, struct sbn_error *reason)
{
    if (group->state == GROUP_FORMING) {
        *reason = group->refusal;
    } else if (group->state == GROUP_ENDED && group->end_kind >= END_BROKEN) {
        *reason = group->ending;
    } else if (group->has_lost_a_rank) {
        const struct member *member;
        DL_SEARCH_SCALAR(group->members, member, rank, group->first_lost);
        append_process(reason, group->first_lost, member ? member->pid : 0,
                       group_host_of(group, group->first_lost));
        sbn_error_append(reason, " was the first to exit or be killed without leaving; no "
                                 "exchange failed");
    } else {
        sbn_error_set(reason, SBN_OK, "its ranks left");
    }
}

void history_add(const struct group *group, uint64_t now)
{
    /* The ranks of a group that forms move on to another. */
    bool moved_on = group->state == GROUP_FORMING ? !group->refusal.status : !group->members;
    struct epitaph *epitaph =
        moved_on || sbn_id_is_probe(group->id) ? NULL : calloc(1, sizeof *epitaph);
    if (!epitaph)
        return;
    memcpy(epitaph->name, group->name, sizeof group->name);
    epitaph->size = group->size;
    epitaph->exchanges = shift_exchanges(group);
    epitaph->ended_at = now;
    explain(group, &epitaph->reason);
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        const struct non_finite *first = &group->meter.non_finite[direction];
        epitaph->non_finite[direction] = *first;
        memcpy(epitaph->non_finite_hosts[direction], group_host_of(group, (int)first->rank),
               HOST_NAME_SIZE);
    }
    const struct member *member;
    DL_FOREACH (group->members, member)
        epitaph->users[epitaph->user_count++] = member->uid;
    if (group->state == GROUP_FORMING)
        epitaph->users[epitaph->user_count++] = group->refused_user;
    DL_PREPEND(group->server->history, epitaph);
    forget_oldest(group->server, epitaph->users[0]);
}

void history_clear(struct server *server)
{
    struct epitaph *epitaph, *next;
    DL_FOREACH_SAFE (server->history, epitaph, next)
        free(epitaph);
    server->history = NULL;
}
