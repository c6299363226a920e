/* Subgroups. One exchange in the parent tells every rank the others' colours and a fresh salt. From
 * those and the parent's id each works out its subgroup's id, so no secret crosses the network. */
#include "client/exchange.h"
#include "client/join.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The salt follows the colours, in pieces that a double holds exactly. */
enum { SALT_PIECES = 4 };

static sbn_status exchange_colours(syncbn_group *parent, const char *how, int colour)
{
    int size = parent->join.size;
    uint32_t salt[SALT_PIECES] = {0};
    if (parent->join.rank == 0 && getentropy(salt, sizeof salt) != 0) {
        sbn_error_set(sbn_thread_error(), SBN_ERR_SYSTEM, "cannot get random bits: %m");
        return sbn_exchange_reject(parent);
    }
    struct sbn_header request;
    struct sbn_slot *slot;
    sbn_status status = sbn_make_request(&request, SBN_OP_SUMS, how, size + SALT_PIECES, 0);
    request.arrays = 1;
    if (status || sbn_exchange_begin(parent, &request, &slot))
        return sbn_thread_error()->status;
    memset(slot->payload, 0, size * sizeof *slot->payload);
    slot->payload[parent->join.rank] = colour;
    for (int piece = 0; piece < SALT_PIECES; piece++)
        slot->payload[size + piece] = salt[piece];
    sbn_exchange_post(parent, true);
    return sbn_exchange_wait(parent);
}

static sbn_status join_subgroup(const syncbn_group *parent, int colour, syncbn_group **subgroup)
{
    const double *colours = parent->segment->reply.payload, *salt = colours + parent->join.size;
    const uint16_t *nodes = parent->segment->node_of_rank;
    struct sbn_join join = {.timeout_ns = parent->join.timeout_ns};
    bool spans_nodes = false;
    for (int rank = 0; rank < parent->join.size; rank++) {
        if (colours[rank] != colour)
            continue;
        join.size++;
        join.rank += rank < parent->join.rank;
        spans_nodes |= nodes[rank] != nodes[parent->join.rank];
    }
    /* The colour goes where it changes the name that operators see. */
    uint64_t tweak[2] = {((uint64_t)salt[0] + colour) << 32 | (uint64_t)salt[1],
                         (uint64_t)salt[2] << 32 | (uint64_t)salt[3]};
    sbn_id_derive(join.id, parent->join.id, tweak, spans_nodes);
    return sbn_group_join(subgroup, &join,
                          &(syncbn_options){.socket = parent->daemon.address.sun_path,
                                            .interrupted = parent->interrupted,
                                            .context = parent->context});
}

static sbn_status begin_split(syncbn_group *parent, syncbn_group **subgroup)
{
    if (subgroup)
        *subgroup = NULL;
    sbn_status status = sbn_exchange_allowed(parent);
    if (status || subgroup)
        return status;
    sbn_error_set(sbn_thread_error(), SBN_ERR_ARGUMENT, "the place for the subgroup is NULL");
    return sbn_exchange_reject(parent);
}

/* `how` stands in for the layer's name, so ranks that split differently are told so. */
static sbn_status split(syncbn_group *parent, const char *how, int colour, syncbn_group **subgroup)
{
    sbn_status status = exchange_colours(parent, how, colour);
    if (status || colour < 0)
        return status;
    status = join_subgroup(parent, colour, subgroup);
    syncbn_set_locator(*subgroup, parent->location.locate, parent->location.context);
    return status;
}

syncbn_status syncbn_split(syncbn_group *parent, int colour, syncbn_group **subgroup)
{
    sbn_status status = begin_split(parent, subgroup);
    return sbn_public(status ? status : split(parent, "(subgroups by colour)", colour, subgroup));
}

syncbn_status syncbn_split_by_node(syncbn_group *parent, syncbn_group **subgroup)
{
    sbn_status status = begin_split(parent, subgroup);
    if (status)
        return sbn_public(status);
    int node = parent->segment->node_of_rank[parent->join.rank];
    return sbn_public(split(parent, "(subgroups by node)", node, subgroup));
}

syncbn_status syncbn_split_consecutive(syncbn_group *parent, int size, syncbn_group **subgroup)
{
    sbn_status status = begin_split(parent, subgroup);
    if (status)
        return sbn_public(status);
    size = size ? size : parent->join.size;
    if (size < 0 || parent->join.size % size != 0) {
        sbn_error_set(
            sbn_thread_error(), SBN_ERR_ARGUMENT,
            "a subgroup's size is %d; it must divide the group's %d ranks, or be 0 for all", size,
            parent->join.size);
        return sbn_public(sbn_exchange_reject(parent));
    }
    char how[48];
    snprintf(how, sizeof how, "(subgroups of %d)", size);
    return sbn_public(split(parent, how, parent->join.rank / size, subgroup));
}
