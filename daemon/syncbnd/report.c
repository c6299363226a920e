#include "daemon/syncbnd/report.h"

#include "daemon/common/wording.h"
#include "daemon/syncbnd/worker.h"
#include "proto/atomic.h"
#include "proto/text.h"

#include <jansson.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utlist.h>

static json_t *text(const char *raw)
{
    char printable[SBN_TEXT_MAX];
    return json_string(sbn_printable(printable, sizeof printable, raw));
}

static json_t *seconds_since(uint64_t then)
{
    uint64_t milliseconds = sbn_time_left(sbn_now(), then) / SBN_MILLISECOND;
    return json_real((double)milliseconds / 1000);
}

static const char *mode_name(uint32_t gpu_use)
{
    if (gpu_use == SBN_GPU_EXCLUSIVE)
        return "gpu-polls";
    return gpu_use == SBN_GPU_SHARED ? "gpu-host-waits" : "host";
}

static json_t *describe_rank(const struct group *group, const struct board *board, int rank)
{
    static const char *const states[] = {[PRESENT] = "present", [LEFT] = "left", [DIED] = "exited"};
    const struct member *member = &group->members[rank];
    if (!member->joined)
        return json_pack("{si ss}", "rank", rank, "state", "absent");
    return json_pack("{si ss so si sI ss}", "rank", rank, "state", states[member->departure],
                     "host", text(group->server->host), "pid", member->pid, "uid",
                     (json_int_t)member->uid, "mode",
                     mode_name(board ? sbn_load(&board->ranks[rank].gpu_use) : SBN_GPU_UNKNOWN));
}

static json_t *describe_forming(const struct group *group)
{
    json_t *awaited = json_array();
    for (int rank = 0; rank < group->size; rank++)
        if (!group->members[rank].joined)
            json_array_append_new(awaited, json_integer(rank));
    return json_pack("{ss so so}", "operation", "join", "seconds", seconds_since(group->created_at),
                     "for", awaited);
}

static json_t *describe_wait(const struct group *group, const struct board *board)
{
    if (group->state == GROUP_FORMING)
        return describe_forming(group);
    if (group->state != GROUP_RUNNING || !board)
        return json_null();
    uint64_t served = sbn_load(&board->exchanges);
    uint64_t since = sbn_load(&board->waiting_since);
    if (!since)
        return json_null();
    struct sbn_header request = board->awaited;
    json_t *awaited = json_array();
    for (int rank = 0; rank < group->size; rank++)
        if (sbn_load(&board->ranks[rank].posted) <= served)
            json_array_append_new(awaited, json_integer(rank));
    /* If the worker has moved on meanwhile, what we read is torn, and the wait is over anyway. */
    if (sbn_load(&board->exchanges) != served) {
        json_decref(awaited);
        return json_null();
    }
    char layer[PRINTABLE_LAYER_SIZE];
    return json_pack("{ss ss so so}", "operation", operation_name(request.operation), "layer",
                     printable_layer(&request, layer), "seconds", seconds_since(since), "for",
                     awaited);
}

static json_t *text_of(const struct sbn_error *error)
{
    return error->status ? text(error->text) : json_null();
}

static json_t *describe_group(const struct group *group)
{
    static const char *const states[] = {[GROUP_FORMING] = "forming",
                                         [GROUP_STARTING] = "starting",
                                         [GROUP_RUNNING] = "running",
                                         [GROUP_FAILED] = "failed"};
    const struct board *board = group->worker ? worker_board(group->worker) : NULL;
    int pid = group->worker ? worker_pid(group->worker) : 0;
    json_t *ranks = json_array();
    for (int rank = 0; rank < group->size; rank++)
        json_array_append_new(ranks, describe_rank(group, board, rank));
    return json_pack("{ss ss si sI so so so so so}", "name", group->name, "state",
                     states[group->state], "size", group->size, "exchanges",
                     (json_int_t)(board ? sbn_load(&board->exchanges) : 0), "worker_pid",
                     pid ? json_integer(pid) : json_null(), "waiting", describe_wait(group, board),
                     "failure", text_of(&group->failure), "last_refusal",
                     text_of(&group->last_refusal), "ranks", ranks);
}

static bool may_see(const struct group *group, uid_t reader)
{
    for (int rank = 0; rank < group->size; rank++)
        if (group->members[rank].joined && group->members[rank].uid == reader)
            return true;
    return reader == 0 || reader == geteuid();
}

static json_t *describe_server(const struct server *server, uid_t reader)
{
    json_t *groups = json_array();
    int hidden = 0;
    const struct group *group;
    DL_FOREACH (server->groups, group) {
        if (may_see(group, reader))
            json_array_append_new(groups, describe_group(group));
        else
            hidden++;
    }
    return json_pack("{ss si so si so so so si}", "version", SBN_VERSION, "protocol",
                     SBN_PROTOCOL_VERSION, "host", text(server->host), "pid", getpid(), "socket",
                     text(server->socket_path), "uptime_seconds", seconds_since(server->started_at),
                     "groups", groups, "other_users_groups", hidden);
}

int report_write(const struct server *server, uid_t reader)
{
    json_t *report = describe_server(server, reader);
    char *json = json_dumps(report, JSON_COMPACT);
    json_decref(report);
    if (!json)
        return -1;
    size_t length = strlen(json);
    int file = memfd_create("syncbn-report", MFD_CLOEXEC);
    if (file >= 0 && pwrite(file, json, length, 0) != (ssize_t)length) {
        close(file);
        file = -1;
    }
    free(json);
    return file;
}
