/* What a node does with its coordinators' dispatches. */
#include "daemon/syncbnd/enrolment.h"
#include "daemon/syncbnd/group.h"

#include <inttypes.h>
#include <utlist.h>

static bool is_addressed(const struct group *group, const struct peer *from,
                         const struct dispatch *dispatch)
{
    return group->coordinator == from && sbn_id_equal(group->id, dispatch->id);
}

static struct member *find_member(const struct server *server, const struct peer *from,
                                  const struct dispatch *dispatch, const uint8_t *nonce)
{
    struct group *group;
    struct member *member;
    DL_FOREACH (server->groups, group)
        if (is_addressed(group, from, dispatch))
            DL_FOREACH (group->members, member)
                if (memcmp(member->nonce, nonce, SBN_NONCE_SIZE) == 0)
                    return member;
    return NULL;
}

/* Returns whether the group now has just the ranks that the plan gives this node, all present. */
static bool enrol_members(struct group *group, const struct peer *from, const struct dispatch *plan)
{
    const struct directory *directory = &group->directory;
    struct span nonces = plan->plan.nonces;
    int planned = 0, found = 0, held;
    for (int rank = 0; rank < group->size; rank++) {
        if (directory->node_of_rank[rank] != plan->node)
            continue;
        uint32_t at = planned++ * SBN_NONCE_SIZE;
        struct member *member = at + SBN_NONCE_SIZE <= nonces.size
                                    ? find_member(group->server, from, plan, nonces.bytes + at)
                                    : NULL;
        if (!member || member->rank != rank || member->group->size != group->size)
            continue;
        if (member->group->state == GROUP_FORMING)
            member_move(member, group);
        found += member->group == group && member->connection;
    }
    const struct member *member;
    DL_COUNT(group->members, member, held);
    return planned > 0 && found == planned && held == planned;
}

static void turn_plan_down(const struct server *server, const struct peer *from,
                           const struct dispatch *plan)
{
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_SYSTEM, "the daemon on %s is out of memory for the group's plan",
                  server->host);
    for (uint32_t at = 0; at + SBN_NONCE_SIZE <= plan->plan.nonces.size; at += SBN_NONCE_SIZE) {
        struct member *member = find_member(server, from, plan, plan->plan.nonces.bytes + at);
        if (member && member->group->state != GROUP_FORMING)
            group_give_up(member->group, &why);
        else if (member && member->connection)
            member_refuse(member, &why);
    }
}

static void take_plan(struct server *server, const struct peer *from, const struct dispatch *plan,
                      uint64_t now)
{
    struct directory directory;
    struct group *group = NULL;
    if (!has_roster(plan->roster))
        return;
    if (directory_decode(&directory, plan->plan.directory, plan->plan.size))
        group = group_for(server, plan->id, plan->roster, (int)plan->plan.size);
    if (!group)
        turn_plan_down(server, from, plan);
    if (!group || group->coordinator != from || group->state == GROUP_ENDED) {
        directory_free(&directory);
        return;
    }
    shift_make_way(group, now);
    directory_free(&group->directory);
    group->directory = directory;
    group->epoch = plan->epoch;
    group->state = GROUP_PAUSED;
    group->due_at = 0;
    if (!group->members)
        group->offered_on = from->serial;
    /* Otherwise news of a rank is on its way, and will bring another plan or the end. */
    if (!enrol_members(group, from, plan))
        return;
    const struct member *member;
    struct sbn_error error;
    DL_FOREACH (group->members, member) {
        if (enrolment_write(member->segment, group->roster, group->epoch, &directory, &error)) {
            group_give_up(group, &error);
            return;
        }
    }
    shift_start(group, plan->node, now);
}

static void take_run(struct group *group)
{
    group->state = GROUP_RUNNING;
    uint32_t nodes = group->directory.nodes;
    if (group->has_run)
        log_info("group %s goes on from exchange %" PRIu64 ", in epoch %u", group->name,
                 group->shift.resume_at, group->epoch);
    else if (!sbn_id_is_probe(group->id))
        log_info("group %s formed with %d rank%s on %u node%s", group->name, group->size,
                 group->size == 1 ? "" : "s", nodes, nodes == 1 ? "" : "s");
    group->server->totals.recoveries += group->has_run;
    group->has_run = true;
    struct member *member;
    DL_FOREACH (group->members, member) {
        if (member->connection && !member->admitted)
            connection_admit(member->connection, group->doorbell);
        member->admitted = true;
        member->join_by = SBN_NEVER;
    }
}

static void take_order(struct group *group, const struct dispatch *order, uint64_t now)
{
    bool current = order->epoch == group->epoch && group->shift.worker;
    group->due_at = 0;
    if (order->type == DISPATCH_VIEW) {
        group->view = *order->view;
        group->viewed_at = now;
        for (int rank = 0; rank < group->size && !group->has_lost_a_rank; rank++)
            if (rank_set_has(&group->view.died, rank))
                group_note_loss(group, rank);
    } else if (order->type == DISPATCH_END && has_roster(group->roster)) {
        group_end(group, order->end.kind, order->end.why);
    } else if (order->type == DISPATCH_WHICH_DIRECTORY && group->directory.nodes) {
        struct dispatch answer = group_dispatch(group, DISPATCH_DIRECTORY);
        answer.directory = group->directory.encoded;
        peer_send(group->coordinator, &answer);
    } else if (order->type == DISPATCH_ADVANCE && current) {
        shift_advance(group, order);
    } else if (order->type == DISPATCH_WATCH && current) {
        shift_watch(group, order->watch);
    } else if (order->type == DISPATCH_RUN && current) {
        take_run(group);
    } else if (order->type == DISPATCH_WHICH_TALLY && current) {
        meter_answer(group, order->round, now);
    } else if (order->type == DISPATCH_PACE) {
        meter_take_pace(group, order->pace, now);
    }
}

void groups_receive(struct server *server, const struct peer *from, const struct dispatch *dispatch,
                    uint64_t now)
{
    if (dispatch->type == DISPATCH_PLAN) {
        take_plan(server, from, dispatch, now);
        return;
    }
    if (dispatch->type == DISPATCH_REFUSE) {
        struct member *member = find_member(server, from, dispatch, dispatch->refuse.nonce);
        if (member && member->connection)
            member_refuse(member, dispatch->refuse.why);
        return;
    }
    struct group *group;
    DL_FOREACH (server->groups, group)
        if (group->state != GROUP_ENDED && is_addressed(group, from, dispatch) &&
            memcmp(group->roster, dispatch->roster, SBN_ROSTER_SIZE) == 0)
            take_order(group, dispatch, now);
}
