#include "daemon/syncbnd/group.h"

#include "daemon/syncbnd/enrolment.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>
#include <utlist.h>

struct group *group_for(struct server *server, const char *id, const uint8_t *roster, int size)
{
    struct group *group;
    DL_FOREACH (server->groups, group)
        if (group->size == size && memcmp(group->roster, roster, SBN_ROSTER_SIZE) == 0 &&
            sbn_id_equal(group->id, id))
            return group;
    group = calloc(1, sizeof *group);
    if (group)
        group->coordinator = peer_dial(server->network, sbn_id_coordinator(id));
    if (!group || !group->coordinator) {
        free(group);
        return NULL;
    }
    group->server = server;
    snprintf(group->id, sizeof group->id, "%s", id);
    sbn_id_name(id, group->name);
    memcpy(group->roster, roster, sizeof group->roster);
    group->size = size;
    group->state = has_roster(roster) ? GROUP_PAUSED : GROUP_FORMING;

    group->doorbell = -1;
    DL_APPEND(server->groups, group);
    return group;
}

static void free_member(struct member *member)
{
    DL_DELETE(member->group->members, member);
    if (member->connection) {
        member->connection->member = NULL;
        close(member->segment);
    }
    free(member);
}

static void free_group(struct group *group)
{
    shift_stop(group);
    struct member *member, *next;
    DL_FOREACH_SAFE (group->members, member, next)
        free_member(member);
    peer_release(group->coordinator);
    directory_free(&group->directory);
    if (group->doorbell >= 0)
        close(group->doorbell);
    DL_DELETE(group->server->groups, group);
    free(group);
}

static int by_rank(const struct member *a, const struct member *b)
{
    return a->rank <= b->rank ? -1 : 1;
}

void member_move(struct member *member, struct group *to)
{
    if (member->group) {
        DL_DELETE(member->group->members, member);
        member->group->due_at = 0;
        member->group->refusal.status = SBN_OK;
    }
    member->group = to;
    DL_INSERT_INORDER(to->members, member, by_rank);
    to->due_at = 0;
}

static void tell_of_end(const struct member *member)
{
    const struct group *group = member->group;
    if (member->connection)
        connection_send(member->connection,
                        group->end_kind == END_FAILED ? SBN_MESSAGE_FAILURE : SBN_MESSAGE_ENDED,
                        &group->ending);
}

static sbn_status check_room(const struct group *group, int rank, struct sbn_error *error)
{
    int count = 0;
    const struct member *member;
    DL_FOREACH (group->members, member) {
        /* Without a roster, that is for the coordinator to say. */
        if (member->rank == rank && has_roster(group->roster))
            return sbn_fail(error, SBN_ERR_REFUSED,
                            "rank %d of group %s is already taken by pid %d", rank, group->name,
                            member->pid);
        count++;
    }
    if (count == SBN_MAX_NODE_RANKS)
        return sbn_fail(error, SBN_ERR_LIMIT, "group %s has %d ranks on %s, which is the limit",
                        group->name, count, group->server->host);
    return SBN_OK;
}

sbn_status member_join(struct connection *connection, const struct sbn_join *join, int segment,
                       uint64_t now, struct sbn_error *error)
{
    struct sbn_identity identity;
    struct sbn_membership stored;
    if (enrolment_read(segment, &identity, &stored, error))
        return error->status;
    if (join->time_left_ns == SBN_NEVER && !has_roster(stored.roster))
        return sbn_fail(error, SBN_ERR_PROTOCOL, "the segment's roster has been overwritten");
    struct group *group = group_for(connection->server, join->id, stored.roster, join->size);
    if (group && check_room(group, join->rank, error))
        return error->status;
    struct member *member = group ? malloc(sizeof *member) : NULL;
    if (!member)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon is out of memory for a rank");
    *member = (struct member){.connection = connection,
                              .segment = segment,
                              .rank = join->rank,
                              .pid = connection->pid,
                              .uid = connection->uid,
                              .gpu = join->gpu,
                              .timeout_ns = join->timeout_ns,
                              .join_by = join->time_left_ns == SBN_NEVER
                                             ? SBN_NEVER
                                             : now + MIN(join->time_left_ns, join->timeout_ns)};
    memcpy(member->nonce, identity.nonce, sizeof member->nonce);
    connection->member = member;
    member_move(member, group);
    group->has_run |= member->join_by == SBN_NEVER;
    if (has_roster(group->roster) && !group->directory.nodes) {
        group->epoch = stored.epoch;
        enrolment_read_directory(segment, &stored, group->size, &group->directory);
    }
    if (group->state == GROUP_ENDED)
        tell_of_end(member);
    else
        connection_send(connection, SBN_MESSAGE_NOTICE, &group->notice);
    return SBN_OK;
}

void member_leave(struct member *member, uint64_t last_reply)
{
    member->departure = LEFT;
    member->last_reply = last_reply;
    member->group->due_at = 0;
    shift_tell_departures(member->group);
}

void member_refuse(struct member *member, const struct sbn_error *why)
{
    member->group->refusal = *why;
    member->group->refused_user = member->uid;
    connection_refuse(member->connection, why);
}

void group_note_loss(struct group *group, int rank)
{
    if (!group->has_lost_a_rank)
        group->first_lost = rank;
    group->has_lost_a_rank = true;
}

void member_depart(struct member *member)
{
    member->connection->member = NULL;
    member->connection = NULL;
    close(member->segment);
    member->departure = member->departure == LEFT ? LEFT : DIED;
    if (member->departure == DIED)
        group_note_loss(member->group, member->rank);
    member->offered = false;
    member->group->due_at = 0;
    shift_tell_departures(member->group);
}

const char *group_state_name(enum group_state state)
{
    static const char *const names[] = {[GROUP_FORMING] = "forming",
                                        [GROUP_STARTING] = "starting",
                                        [GROUP_RUNNING] = "running",
                                        [GROUP_PAUSED] = "paused",
                                        [GROUP_ENDED] = "ended"};
    return names[state];
}

const char *group_host_of(const struct group *group, int rank)
{
    const struct directory *directory = &group->directory;
    return directory->nodes ? directory->names[directory->node_of_rank[rank]].host
                            : group->server->host;
}

bool group_waits(const struct group *group)
{
    return group->view.waits && group->state != GROUP_ENDED;
}

struct dispatch group_dispatch(const struct group *group, enum dispatch_type type)
{
    struct dispatch dispatch = {
        .type = type, .id = group->id, .epoch = group->epoch, .node = group->shift.node};
    memcpy(dispatch.roster, group->roster, sizeof dispatch.roster);
    return dispatch;
}

void group_send_trouble(const struct group *group, enum trouble_kind kind,
                        const struct sbn_error *why)
{
    struct dispatch news = group_dispatch(group, DISPATCH_TROUBLE);
    news.trouble.kind = (uint8_t)kind;
    news.trouble.why = why;
    peer_send(group->coordinator, &news);
}

void group_end(struct group *group, enum end_kind kind, const struct sbn_error *why)
{
    if (group->state == GROUP_ENDED)
        return;
    shift_stop(group);
    group->state = GROUP_ENDED;
    group->end_kind = kind;
    group->ending = *why;
    group->due_at = 0;
    if (kind >= END_BROKEN) {
        log_warning("group %s failed: %s", group->name, why->text);
        group->server->totals.failures[why->status] += !sbn_id_is_probe(group->id);
    }
    const struct member *member;
    DL_FOREACH (group->members, member)
        tell_of_end(member);
}

void group_give_up(struct group *group, const struct sbn_error *why)
{
    group->owes_word |= group->state != GROUP_ENDED;
    group_end(group, END_BROKEN, why);
}

static void offer(const struct group *group, struct member *member, uint64_t now)
{
    struct dispatch seat = group_dispatch(group, DISPATCH_SEAT);
    seat.seat = (struct seat_news){
        .size = group->size,
        .rank = member->rank,
        .pid = member->pid,
        /* One that only waits to be released still has its segment to offer. */
        .departure = (uint8_t)(member->connection ? PRESENT : member->departure),
        .timeout_ns = member->timeout_ns,
        .time_left_ns =
            member->join_by == SBN_NEVER ? SBN_NEVER : sbn_time_left(member->join_by, now)};
    memcpy(seat.seat.nonce, member->nonce, sizeof member->nonce);
    peer_send(group->coordinator, &seat);
    member->offered = true;
}

static bool has_connections(const struct group *group)
{
    const struct member *member;
    DL_FOREACH (group->members, member)
        if (member->connection)
            return true;
    return false;
}

static void keep_coordinator_informed(struct group *group, uint64_t now)
{
    const struct peer *coordinator = group->coordinator;
    bool is_new = coordinator->serial != group->offered_on;
    if (!coordinator->up || (group->state == GROUP_ENDED && !group->owes_word) ||
        (is_new && !has_connections(group)))
        return;
    group->offered_on = coordinator->serial;
    /* Those that are here come first, since a departure alone makes no assembly. */
    struct member *member;
    DL_FOREACH (group->members, member)
        if (member->connection && (is_new || !member->offered))
            offer(group, member, now);
    if (group->owes_word)
        group_send_trouble(group, TROUBLE_FATAL, &group->ending);
    group->owes_word = false;
    DL_FOREACH (group->members, member)
        if (!member->connection && (is_new || !member->offered))
            offer(group, member, now);
}

static void release_leavers(const struct group *group)
{
    const struct member *member;
    DL_FOREACH (group->members, member) {
        if (member->connection && member->departure == LEFT &&
            (member->last_reply <= group->view.settled || group->state == GROUP_ENDED)) {
            connection_send(member->connection, SBN_MESSAGE_RELEASED, NULL);
            connection_close(member->connection);
        }
    }
}

/* With its ranks gone, its worker may still have to pass on what they posted. */
static bool is_needed(const struct group *group)
{
    const struct peer *coordinator = group->coordinator;
    return has_connections(group) ||
           (group->shift.worker && coordinator->up && coordinator->serial == group->offered_on);
}

static void think(struct group *group, uint64_t now)
{
    /* Before news of departures, which may be the end of the group. */
    meter_read(group);
    release_leavers(group);
    uint64_t notices_due_at = group->state == GROUP_ENDED ? SBN_NEVER : notices_think(group, now);
    /* Before the worker's news, which a new coordinator could not place. */
    keep_coordinator_informed(group, now);
    uint64_t shift_due_at = shift_think(group, now);
    group->due_at =
        group->owes_word && group->coordinator->up ? now : MIN(notices_due_at, shift_due_at);

    struct member *member, *next;
    DL_FOREACH_SAFE (group->members, member, next)
        if (group->state == GROUP_FORMING && !member->connection)
            free_member(member);
    if (is_needed(group))
        return;
    history_add(group, now);
    if (group->has_run && !sbn_id_is_probe(group->id))
        log_info("group %s ended after %" PRIu64 " exchanges", group->name, shift_exchanges(group));
    free_group(group);
}

uint64_t groups_think(struct server *server, uint64_t now)
{
    struct group *group, *next;
    DL_FOREACH_SAFE (server->groups, group, next)
        if (now >= group->due_at)
            think(group, now);
    uint64_t due_at = SBN_NEVER;
    DL_FOREACH (server->groups, group)
        due_at = MIN(due_at, group->due_at);
    return due_at;
}

void groups_read_meters(struct server *server)
{
    struct group *group;
    DL_FOREACH (server->groups, group)
        meter_read(group);
}

bool groups_have_ranks(const struct server *server)
{
    const struct group *group;
    DL_FOREACH (server->groups, group)
        if (has_connections(group))
            return true;
    return false;
}

void groups_peer_changed(struct server *server, const struct peer *peer)
{
    struct group *group;
    DL_FOREACH (server->groups, group) {
        if (group->coordinator != peer)
            continue;
        group->due_at = 0;
        if (!peer->up) {
            uint64_t settled = group->view.settled;
            group->view = (struct view){.settled = settled};
        }
    }
}

void groups_clear(struct server *server)
{
    struct group *group, *next;
    DL_FOREACH_SAFE (server->groups, group, next)
        free_group(group);
    history_clear(server);
}
