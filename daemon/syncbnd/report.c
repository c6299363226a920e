#include "daemon/syncbnd/report.h"

#include "daemon/coordinator/assembly.h"
#include "daemon/peers/greeting.h"
#include "daemon/syncbnd/group.h"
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

static json_t *text_of(const struct sbn_error *error)
{
    return error->status ? text(error->text) : json_null();
}

static json_t *describe_member(const struct member *member, int index)
{
    static const char *const states[] = {[PRESENT] = "present", [LEFT] = "left", [DIED] = "exited"};
    const struct group *group = member->group;
    const struct board *board = group->shift.worker ? worker_board(group->shift.worker) : NULL;
    return json_pack("{si ss so si sI ss}", "rank", member->rank, "state",
                     states[member->departure], "host", text(group->server->host), "pid",
                     member->pid, "uid", (json_int_t)member->uid, "mode",
                     mode_name(board ? sbn_load(&board->worker.gpu_use[index]) : SBN_GPU_UNKNOWN));
}

static bool knows_of_all(const struct group *group)
{
    return group->coordinator->up && (group->viewed_at || group->state == GROUP_RUNNING);
}

static const char *state_elsewhere(const struct group *group, int rank)
{
    const struct view *view = &group->view;
    if (rank_set_has(&view->left, rank))
        return "left";
    if (rank_set_has(&view->died, rank))
        return "exited";
    if (rank_set_has(&view->silent, rank))
        return "silent";
    if (!knows_of_all(group))
        return "unknown";
    return !view->request.operation && rank_set_has(&view->awaited, rank) ? "absent" : "present";
}

static json_t *describe_ranks(const struct group *group)
{
    const struct directory *directory = &group->directory;
    const struct member *member = group->members;
    json_t *ranks = json_array();
    for (int rank = 0, index = 0; rank < group->size; rank++) {
        for (; member && member->rank < rank; index++)
            member = member->next;
        json_t *entry = member && member->rank == rank ? describe_member(member, index)
                                                       : json_pack("{si ss}", "rank", rank, "state",
                                                                   state_elsewhere(group, rank));
        if (directory->nodes) {
            int node = directory->node_of_rank[rank];
            json_object_set_new(entry, "node", json_integer(node));
            json_object_set_new(entry, "host", text(directory->names[node].host));
        }
        json_array_append_new(ranks, entry);
    }
    return ranks;
}

static json_t *describe_nodes(const struct directory *directory)
{
    json_t *nodes = json_array();
    for (uint32_t node = 0; node < directory->nodes; node++) {
        const struct node_name *name = &directory->names[node];
        json_array_append_new(nodes,
                              json_pack("{so ss?}", "host", text(name->host), "address",
                                        name->address.port ? ADDRESS_TEXT(&name->address) : NULL));
    }
    return nodes;
}

static json_t *describe_wait(const struct group *group)
{
    const struct view *view = &group->view;
    if (!view->waits || group->state == GROUP_ENDED)
        return json_null();
    json_t *awaited = json_array();
    for (int rank = 0; rank < group->size; rank++)
        if (rank_set_has(&view->awaited, rank))
            json_array_append_new(awaited, json_integer(rank));
    json_t *seconds = seconds_since(sbn_time_left(group->viewed_at, view->waited_ns));
    if (!view->request.operation)
        return json_pack("{ss so so}", "operation", "join", "seconds", seconds, "for", awaited);
    char layer[PRINTABLE_LAYER_SIZE];
    return json_pack("{ss ss so so}", "operation", operation_name(view->request.operation), "layer",
                     printable_layer(&view->request, layer), "seconds", seconds, "for", awaited);
}

static const char *state_of(const struct group *group)
{
    static const char *const states[] = {[GROUP_FORMING] = "forming",
                                         [GROUP_STARTING] = "starting",
                                         [GROUP_RUNNING] = "running",
                                         [GROUP_PAUSED] = "paused",
                                         [GROUP_ENDED] = "failed"};
    return group->state == GROUP_ENDED && group->end_kind < END_BROKEN ? "ended"
                                                                       : states[group->state];
}

static json_t *describe_group(const struct group *group)
{
    const struct worker *worker = group->shift.worker;
    const char *coordinator = sbn_id_coordinator(group->id);
    return json_pack(
        "{ss ss si sI sI ss? so so so so so so so}", "name", group->name, "state", state_of(group),
        "size", group->size, "exchanges", (json_int_t)shift_exchanges(group), "epoch",
        (json_int_t)group->epoch, "coordinator", *coordinator ? coordinator : NULL, "worker_pid",
        worker ? json_integer(worker_pid(worker)) : json_null(), "waiting", describe_wait(group),
        "notice", group->state == GROUP_ENDED ? json_null() : text_of(&group->notice), "failure",
        text_of(&group->ending), "last_refusal", text_of(&group->view.last_refusal), "nodes",
        describe_nodes(&group->directory), "ranks", describe_ranks(group));
}

static bool is_operator(uid_t reader)
{
    return reader == 0 || reader == geteuid();
}

static bool may_see(const struct group *group, uid_t reader)
{
    const struct member *member;
    DL_FOREACH (group->members, member)
        if (member->uid == reader)
            return true;
    return is_operator(reader);
}

/* These may have no rank here, and so no user. */
static json_t *describe_coordinated(const struct coordinator *coordinator, uid_t reader)
{
    json_t *list = json_array();
    const struct assembly *assembly;
    DL_FOREACH (coordinator->assemblies, assembly)
        if (is_operator(reader) && assembly->state != ENDED && *sbn_id_coordinator(assembly->id))
            json_array_append_new(list,
                                  json_pack("{ss si si so so}", "name", assembly->name, "size",
                                            assembly->size, "joined", assembly->offered, "notice",
                                            text_of(&assembly->shown.notice), "nodes",
                                            describe_nodes(&assembly->directory)));
    return list;
}

static json_t *describe_cluster(const struct server *server, uid_t reader)
{
    const struct cluster *cluster = &server->config.cluster;
    if (!server->config.clustered)
        return json_null();
    return json_pack("{ss ss ss si so}", "address", cluster->advertised, "listen",
                     ADDRESS_TEXT(&cluster->listen), "transport",
                     transport_name(cluster->transport), "protocol", CLUSTER_PROTOCOL_NEWEST,
                     "coordinates", describe_coordinated(&server->coordinator, reader));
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
    return json_pack("{ss si so si so so so so si}", "version", SBN_VERSION, "protocol",
                     SBN_PROTOCOL_VERSION, "host", text(server->host), "pid", getpid(), "socket",
                     text(server->socket_path), "uptime_seconds", seconds_since(server->started_at),
                     "cluster", describe_cluster(server, reader), "groups", groups,
                     "other_users_groups", hidden);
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
