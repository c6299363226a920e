#include "daemon/syncbnd/report.h"

#include "daemon/coordinator/assembly.h"
#include "daemon/peers/greeting.h"
#include "daemon/syncbnd/condition.h"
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

static json_t *share_of_one(uint32_t share)
{
    return json_real((double)share / WHOLE_SHARE);
}

static json_t *list_ranks(const struct rank_set *set, int size, bool those_in_it)
{
    json_t *list = json_array();
    for (int rank = 0; rank < size; rank++)
        if (rank_set_has(set, rank) == those_in_it)
            json_array_append_new(list, json_integer(rank));
    return list;
}

/* Takes the object, and returns it. */
static json_t *add_request(json_t *object, const struct sbn_header *request)
{
    char layer[PRINTABLE_LAYER_SIZE];
    if (request->operation)
        json_object_update_new(object,
                               json_pack("{ss ss}", "operation", operation_name(request->operation),
                                         "layer", printable_layer(request, layer)));
    return object;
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
    const struct pace *pace = meter_pace(group, sbn_now());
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
        if (pace && pace->count)
            json_object_set_new(entry, "wait_share", share_of_one(pace->shares[rank]));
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
    if (!group_waits(group))
        return json_null();
    return add_request(json_pack("{ss so so so}", "operation", "join", "seconds",
                                 seconds_since(sbn_time_left(group->viewed_at, view->waited_ns)),
                                 "ranks", list_ranks(&view->awaited, group->size, false), "for",
                                 list_ranks(&view->awaited, group->size, true)),
                       &view->request);
}

static json_t *describe_slowest(const struct group *group, double rate)
{
    const struct pace *pace = meter_pace(group, sbn_now());
    if (!pace || !pace->cost || rate == 0)
        return json_null();
    return add_request(json_pack("{si si so so sf so}", "rank", (int)pace->last, "pid",
                                 (int)pace->last_pid, "host",
                                 text(group_host_of(group, (int)pace->last)), "cost_share",
                                 share_of_one(pace->cost), "cost_seconds_per_exchange",
                                 (double)pace->cost / WHOLE_SHARE / rate, "late_ranks",
                                 list_ranks(&pace->late, group->size, true)),
                       &pace->costly);
}

/* The earlier comes first. */
static json_t *describe_non_finite(const struct non_finite firsts[DIRECTIONS],
                                   const char *const hosts[DIRECTIONS])
{
    json_t *list = json_array();
    for (int i = 0; i < DIRECTIONS; i++) {
        int direction = i ^ (firsts[1].sequence < firsts[0].sequence);
        const struct non_finite *first = &firsts[direction];
        if (first->sequence)
            json_array_append_new(list,
                                  add_request(json_pack("{si so sI sI}", "rank", (int)first->rank,
                                                        "host", text(hosts[direction]), "exchange",
                                                        (json_int_t)first->sequence, "channel",
                                                        (json_int_t)first->channel),
                                              &first->request));
    }
    return list;
}

static const char *state_of(const struct group *group)
{
    bool has_failed = group->state == GROUP_ENDED && group->end_kind >= END_BROKEN;
    return has_failed ? "failed" : group_state_name(group->state);
}

static json_t *describe_group(const struct group *group)
{
    const struct worker *worker = group->shift.worker;
    const char *coordinator = sbn_id_coordinator(group->id);
    const struct non_finite *firsts = group->meter.non_finite;
    const char *hosts[] = {group_host_of(group, (int)firsts[0].rank),
                           group_host_of(group, (int)firsts[1].rank)};
    double rate = worker ? meter_rate(&group->meter, sbn_now()) : 0;
    return json_pack("{ss ss si sI sf sI ss? so so so so so so so so so}", "name", group->name,
                     "state", state_of(group), "size", group->size, "exchanges",
                     (json_int_t)shift_exchanges(group), "exchanges_per_second", rate, "epoch",
                     (json_int_t)group->epoch, "coordinator", *coordinator ? coordinator : NULL,
                     "worker_pid", worker ? json_integer(worker_pid(worker)) : json_null(),
                     "waiting", describe_wait(group), "slowest", describe_slowest(group, rate),
                     "non_finite", describe_non_finite(firsts, hosts), "notice",
                     group->state == GROUP_ENDED ? json_null() : text_of(&group->notice), "failure",
                     text_of(&group->ending), "last_refusal", text_of(&group->view.last_refusal),
                     "nodes", describe_nodes(&group->directory), "ranks", describe_ranks(group));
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

static json_t *describe_history(const struct server *server, uid_t reader)
{
    json_t *list = json_array();
    const struct epitaph *epitaph;
    DL_FOREACH (server->history, epitaph) {
        bool visible = is_operator(reader);
        for (int i = 0; i < epitaph->user_count; i++)
            visible |= epitaph->users[i] == reader;
        if (!visible)
            continue;
        sbn_status status = epitaph->reason.status;
        const char *hosts[] = {epitaph->non_finite_hosts[0], epitaph->non_finite_hosts[1]};
        json_array_append_new(list,
                              json_pack("{ss si sI sI so ss? so so}", "name", epitaph->name, "size",
                                        epitaph->size, "uid", (json_int_t)epitaph->users[0],
                                        "exchanges", (json_int_t)epitaph->exchanges, "seconds_ago",
                                        seconds_since(epitaph->ended_at), "error",
                                        status ? sbn_status_code(status) : NULL, "reason",
                                        text(epitaph->reason.text), "non_finite",
                                        describe_non_finite(epitaph->non_finite, hosts)));
    }
    return list;
}

/* These may have no rank here, and so no user. */
static json_t *describe_coordinated(const struct coordinator *coordinator, uid_t reader)
{
    json_t *list = json_array();
    const struct assembly *assembly;
    DL_FOREACH (coordinator->assemblies, assembly)
        if (is_operator(reader) && assembly->state != ENDED && !sbn_id_is_probe(assembly->id) &&
            *sbn_id_coordinator(assembly->id))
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
        if (sbn_id_is_probe(group->id))
            continue;
        if (may_see(group, reader))
            json_array_append_new(groups, describe_group(group));
        else
            hidden++;
    }
    struct sbn_error concern = {0};
    condition_is_degraded(server, sbn_now(), &concern);
    return json_pack("{ss si so si so so so so so si so}", "version", SBN_VERSION, "protocol",
                     SBN_PROTOCOL_VERSION, "host", text(server->host), "pid", getpid(), "socket",
                     text(server->socket_path), "uptime_seconds", seconds_since(server->started_at),
                     "degraded", text_of(&concern), "cluster", describe_cluster(server, reader),
                     "groups", groups, "other_users_groups", hidden, "recently_ended",
                     describe_history(server, reader));
}

int report_write(struct server *server, uid_t reader)
{
    groups_read_meters(server);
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
