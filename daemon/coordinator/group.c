#include "daemon/coordinator/group.h"

struct global_group *global_group_create(struct global_group **list,
                                         const struct cluster_message *message, uint64_t now)
{
    struct global_group *group = calloc(1, sizeof *group);
    if (!group)
        return NULL;
    int size = (int)message->registration.size;
    *group = (struct global_group){
        .size = size,
        .is_probe = sbn_id_is_probe(message->id),
        .lifecycle.since = now,
        .registry.ranks = calloc(size, sizeof(struct registered_rank)),
        .placement.ranks_by_node = calloc(size, sizeof(uint16_t)),
        .stall.exchange = {0, size, calloc(size, sizeof(struct rank_identity)),
                           calloc(size, sizeof(struct rank_progress)), 0}};
    snprintf(group->id, sizeof group->id, "%s", message->id);
    sbn_id_name(message->id, group->name);
    memcpy(group->incarnation, message->incarnation, sizeof group->incarnation);
    APPEND(*list, group);
    if (group->registry.ranks && group->placement.ranks_by_node && group->stall.exchange.who &&
        group->stall.exchange.ranks)
        return group;
    global_group_free(list, group);
    return NULL;
}

static void free_nodes(struct group_nodes nodes)
{
    free(nodes.placed);
    free(nodes.awaited);
    free(nodes.starting);
    free(nodes.reporting);
    free(nodes.samples);
}

bool global_group_make_nodes(struct global_group *group, uint32_t count)
{
    struct group_nodes made = {
        calloc(count, sizeof *made.placed), calloc(count, sizeof *made.awaited),
        calloc(count, sizeof *made.starting), calloc(count, sizeof *made.reporting),
        calloc(count, sizeof *made.samples)};
    bool is_made = made.placed && made.awaited && made.starting && made.reporting && made.samples;
    free_nodes(is_made ? group->nodes : made);
    if (is_made)
        group->nodes = made;
    return is_made;
}

void global_group_free(struct global_group **list, struct global_group *group)
{
    REMOVE(*list, group);
    topology_free(&group->placement.topology);
    free_nodes(group->nodes);
    free(group->placement.ranks_by_node);
    free(group->registry.ranks);
    free(group->stall.exchange.who);
    free(group->stall.exchange.ranks);
    free(group);
}

struct global_group *global_group_find(struct global_group *list, const char *id,
                                       const uint8_t *incarnation)
{
    while (list &&
           (list->lifecycle.state == GLOBAL_ENDED ||
            !same_incarnation(list->incarnation, incarnation) || !sbn_id_equal(list->id, id)))
        list = list->next;
    return list;
}

const char *host_of_rank(const struct global_group *group, int rank)
{
    const struct peer *peer = group->registry.ranks[rank].peer;
    return peer ? peer->host : topology_host(&group->placement.topology, rank, "an unknown node");
}

struct sbn_error blame_rank(const struct global_group *group, int rank)
{
    struct sbn_error error = {.status = SBN_ERR_PEER};
    append_process(&error, rank, group->registry.ranks[rank].pid, host_of_rank(group, rank));
    return error;
}

struct cluster_message message_about(const struct global_group *group,
                                     enum cluster_message_type type)
{
    struct cluster_message message = {type, group->id, .generation = group->bootstrap.generation};
    memcpy(message.incarnation, group->incarnation, sizeof message.incarnation);
    return message;
}

void send_to_node(struct peer *node, const struct cluster_message *message)
{
    cluster_message_trace(message, "coordinator sends", "to", node->host);
    net_send(node, cluster_message_encode(message));
}

uint32_t visit_peers(const struct global_group *group,
                     void (*visit)(struct peer *, const struct cluster_message *),
                     const struct cluster_message *message)
{
    static uint64_t visits;
    uint32_t count = 0;
    visits++;
    for (int rank = 0; rank < group->size; rank++) {
        struct peer *peer = group->registry.ranks[rank].peer;
        if (!peer || peer->visit == visits)
            continue;
        peer->visit = visits;
        peer->number = count++;
        if (visit)
            visit(peer, message);
    }
    return count;
}

void broadcast(const struct global_group *group, const struct cluster_message *message)
{
    visit_peers(group, send_to_node, message);
}
