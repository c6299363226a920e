#include "daemon/coordinator/placement.h"

#include "daemon/coordinator/lifecycle.h"

/* Takes the topology, which has no encoding if memory has run out. */
static void adopt(struct global_group *group, struct topology topology, uint64_t now)
{
    struct global_placement *placement = &group->placement;
    if (!topology.encoded.size || !global_group_make_nodes(group, topology.nodes)) {
        topology_free(&topology);
        lifecycle_end(group, END_BROKEN,
                      SBN_ERROR(SBN_ERR_SYSTEM,
                                "the coordinator is out of memory for a group of %d ranks",
                                group->size),
                      now);
        return;
    }
    topology_free(&placement->topology);
    placement->topology = topology;
    struct placed_node *nodes = group->nodes.placed;
    for (int rank = 0; rank < group->size; rank++)
        nodes[topology.node_of_rank[rank]].count++;
    for (int node = 0, first = 0; node < (int)topology.nodes; node++) {
        nodes[node].first = first;
        first += nodes[node].count;
        nodes[node].count = 0;
    }
    for (int rank = 0; rank < group->size; rank++) {
        struct placed_node *node = &nodes[topology.node_of_rank[rank]];
        placement->ranks_by_node[node->first + node->count++] = (uint16_t)rank;
    }
}

void placement_decode(struct global_group *group, struct span encoded, uint64_t now)
{
    struct topology topology;
    if (!group->nodes.placed && topology_decode(&topology, encoded, group->size))
        adopt(group, topology, now);
}

static void fill(const struct global_group *group, struct topology *topology)
{
    const struct peer *self = NULL, *other = NULL;
    for (int rank = 0; rank < group->size; rank++) {
        const struct peer *peer = group->registry.ranks[rank].peer;
        topology->node_of_rank[rank] = (uint16_t)peer->number;
        memcpy(topology->names[peer->number].host, peer->host, sizeof peer->host);
        topology->names[peer->number].address = peer->address;
        self = peer->is_self ? peer : self;
        other = peer->is_self || other ? other : peer;
    }
    /* This daemon may listen on a wildcard, or be dialled through loopback. Its address in the
     * group is the one at which the other nodes reach it. */
    if (self && other)
        topology->names[self->number].address = other->own_address;
    topology_encode(topology);
}

bool placement_compute(struct global_group *group, uint64_t now)
{
    struct topology topology;
    if (topology_create(&topology, group->size, visit_peers(group, NULL, NULL)))
        fill(group, &topology);
    adopt(group, topology, now);
    const struct global_placement *placement = &group->placement;
    for (uint32_t node = 0; node < placement->topology.nodes; node++)
        if (group->nodes.placed[node].count > SBN_MAX_NODE_RANKS)
            lifecycle_end(group, END_BROKEN,
                          SBN_ERROR(SBN_ERR_LIMIT,
                                    "%s has %d of the group's ranks; the limit is %d",
                                    placement->topology.names[node].host,
                                    group->nodes.placed[node].count, SBN_MAX_NODE_RANKS),
                          now);
    return group->lifecycle.state != GLOBAL_ENDED;
}
