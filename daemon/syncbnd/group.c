#include "daemon/syncbnd/group.h"

#include "daemon/common/wording.h"
#include "daemon/syncbnd/worker.h"
#include "proto/atomic.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

static void append_absent(const struct group *group, struct sbn_error *sentence)
{
    struct rank_set absent = {0};
    for (int rank = 0; rank < group->size; rank++)
        if (!group->members[rank].joined)
            rank_set_add(&absent, rank);
    append_ranks(sentence, &absent);
    sbn_error_append(sentence, " of %d did not join", group->size);
}

static void on_stall(uv_timer_t *timer)
{
    const struct group *group = timer->data;
    struct sbn_error sentence = {0};
    append_absent(group, &sentence);
    log_warning("group %s is stalled: %s within %g s", group->name, sentence.text,
                sbn_seconds(STALL_WARNING_AFTER));
}

static void fail(struct group *group, const struct sbn_error *failure)
{
    if (group->state == GROUP_FAILED)
        return;
    group->state = GROUP_FAILED;
    group->failure = *failure;
    uv_timer_stop(&group->stall_warning);
    log_warning("group %s failed: %s", group->name, failure->text);
    for (int rank = 0; rank < group->size; rank++) {
        struct connection *connection = group->members[rank].connection;
        if (connection) {
            uv_timer_stop(&connection->deadline);
            connection_send_failure(connection, failure);
        }
    }
}

static void on_worker_ready(struct group *group, int doorbell)
{
    if (group->state != GROUP_STARTING)
        return;
    group->state = GROUP_RUNNING;
    log_info("group %s formed with %d rank%s", group->name, group->size,
             group->size == 1 ? "" : "s");
    for (int rank = 0; rank < group->size; rank++)
        if (group->members[rank].connection)
            connection_admit(group->members[rank].connection, doorbell);
}

static void start(struct group *group)
{
    group->state = GROUP_STARTING;
    uv_timer_stop(&group->stall_warning);
    struct sbn_error failure;
    group->worker = worker_start(group, (struct worker_events){on_worker_ready, fail}, &failure);
    for (int rank = 0; rank < group->size; rank++) {
        struct connection *connection = group->members[rank].connection;
        close(connection->segment);
        connection->segment = -1;
    }
    if (!group->worker)
        fail(group, &failure);
}

static struct group *create(struct server *server, const struct sbn_join *join)
{
    struct group *group = calloc(1, sizeof *group + join->size * sizeof *group->members);
    if (!group)
        return NULL;
    group->server = server;
    memcpy(group->id, join->id, sizeof group->id);
    sbn_id_name(join->id, group->name);
    group->size = join->size;
    group->created_at = sbn_now();
    uv_timer_init(server->loop, &group->stall_warning);
    group->stall_warning.data = group;
    uv_timer_start(&group->stall_warning, on_stall, STALL_WARNING_AFTER / SBN_MILLISECOND, 0);
    DL_APPEND(server->groups, group);
    return group;
}

static sbn_status check_fit(const struct group *group, const struct connection *newcomer,
                            const struct sbn_join *join, struct sbn_error *error)
{
    /* A group that has lost a rank no longer speaks for its id, but its members still hold theirs.
     */
    bool whole = group->state == GROUP_FORMING || group->present == group->size;
    bool taken = join->rank < group->size && group->members[join->rank].connection;
    if (group->state == GROUP_FAILED || !(taken || (whole && join->size != group->size)))
        return SBN_OK;
    *error = (struct sbn_error){.status = SBN_ERR_REFUSED};
    append_process(error, join->rank, newcomer->pid, group->server->host);
    if (join->size != group->size)
        sbn_error_append(error, " says that group %s has size %d, but the ranks before it said %d",
                         group->name, join->size, group->size);
    else
        sbn_error_append(error, " cannot join group %s: that rank is already taken by pid %d",
                         group->name, group->members[join->rank].pid);
    return SBN_ERR_REFUSED;
}

sbn_status group_add(struct connection *connection, const struct sbn_join *join,
                     struct sbn_error *error)
{
    if (join->size > SBN_MAX_NODE_RANKS)
        return sbn_fail(error, SBN_ERR_LIMIT,
                        "the group's size is %d; the limit on one node is %d ranks", join->size,
                        SBN_MAX_NODE_RANKS);
    struct group *group = NULL, *namesake;
    DL_FOREACH (connection->server->groups, namesake) {
        if (!sbn_id_equal(namesake->id, join->id))
            continue;
        if (check_fit(namesake, connection, join, error)) {
            namesake->last_refusal = *error;
            return SBN_ERR_REFUSED;
        }
        if (namesake->state == GROUP_FORMING)
            group = namesake;
    }
    if (!group)
        group = create(connection->server, join);
    if (!group)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon is out of memory for a group");

    connection->group = group;
    group->members[join->rank] =
        (struct member){true, connection->pid, connection->uid, PRESENT, connection};
    if (++group->present == group->size)
        start(group);
    return SBN_OK;
}

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

static void end(struct group *group)
{
    if (group->worker) {
        /* The ranks may have heard the worker's verdict, and gone, before we saw it exit. */
        const struct board *board = worker_board(group->worker);
        struct sbn_error failure;
        if (worker_verdict(group->worker, &failure))
            fail(group, &failure);
        log_info("group %s ended after %" PRIu64 " exchanges", group->name,
                 sbn_load(&board->exchanges));
        worker_release(group->worker);
    }
    DL_DELETE(group->server->groups, group);
    uv_close((uv_handle_t *)&group->stall_warning, on_closed);
}

void group_remove(struct connection *connection, enum departure departure)
{
    struct group *group = connection->group;
    connection->group = NULL;
    group->members[connection->rank].connection = NULL;
    group->members[connection->rank].departure = departure;
    if (group->state == GROUP_FORMING) {
        struct sbn_error failure = {.status = SBN_ERR_PEER};
        append_process(&failure, connection->rank, connection->pid, group->server->host);
        sbn_error_append(&failure, " exited or was killed while the group was forming");
        fail(group, &failure);
    }
    if (group->worker)
        worker_tell_departure(group->worker, connection->rank, departure);
    if (--group->present == 0)
        end(group);
}

void group_time_out(struct connection *connection)
{
    struct group *group = connection->group;
    struct sbn_error failure;
    sbn_error_set(&failure, SBN_ERR_TIMEOUT, "timed out: ");
    if (group->state == GROUP_FORMING)
        append_absent(group, &failure);
    else
        sbn_error_append(&failure, "the worker on %s did not start", group->server->host);
    sbn_error_append(&failure, " within %g s", sbn_seconds(connection->timeout_ns));
    if (group->last_refusal.status)
        sbn_error_append(&failure, "; one was refused: %s", group->last_refusal.text);
    fail(group, &failure);
}

void groups_fail_all(struct server *server, const struct sbn_error *failure)
{
    struct group *group;
    DL_FOREACH (server->groups, group)
        fail(group, failure);
}
