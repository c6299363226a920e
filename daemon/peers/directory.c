#include "daemon/peers/directory.h"

#include <stdlib.h>
#include <string.h>

enum { LONGEST_NAME = sizeof(uint32_t) + sizeof(struct node_name) };
static_assert(8 + SBN_MAX_RANKS * (2 + LONGEST_NAME) <= SBN_DIRECTORY_MAX, "any fits a segment");

bool directory_create(struct directory *directory, uint32_t size, uint32_t nodes)
{
    *directory = (struct directory){.size = size,
                                    .nodes = nodes,
                                    .node_of_rank = calloc(size, sizeof *directory->node_of_rank),
                                    .names = calloc(nodes, sizeof *directory->names)};
    if (directory->node_of_rank && directory->names)
        return true;
    directory_free(directory);
    return false;
}

static void wire_contents(struct wire *wire, struct directory *directory)
{
    wire_bytes(wire, directory->node_of_rank, directory->size * sizeof *directory->node_of_rank);
    for (uint32_t node = 0; node < directory->nodes; node++) {
        wire_text(wire, directory->names[node].host, HOST_NAME_SIZE);
        wire_field(wire, &directory->names[node].address);
    }
}

bool directory_encode(struct directory *directory)
{
    size_t room = 8 + directory->size * sizeof(uint16_t) + directory->nodes * LONGEST_NAME;
    uint8_t *bytes = malloc(room);
    if (!bytes)
        return false;
    struct wire wire = wire_for_writing(bytes, room);
    wire_field(&wire, &directory->size);
    wire_field(&wire, &directory->nodes);
    wire_contents(&wire, directory);
    directory->encoded = (struct span){bytes, (uint32_t)wire.at};
    return true;
}

static bool is_numbered_in_order(const struct directory *directory)
{
    uint32_t seen = 0;
    for (uint32_t rank = 0; rank < directory->size; rank++) {
        if (directory->node_of_rank[rank] > seen)
            return false;
        seen += directory->node_of_rank[rank] == seen;
    }
    return seen == directory->nodes;
}

bool directory_decode(struct directory *directory, struct span encoded, uint32_t size)
{
    struct wire wire = wire_for_reading(encoded.bytes, encoded.size);
    uint32_t its_size, nodes;
    wire_field(&wire, &its_size);
    wire_u32(&wire, &nodes, size);
    *directory = (struct directory){0};
    if (its_size != size || nodes == 0 || !directory_create(directory, size, nodes))
        return false;
    wire_contents(&wire, directory);
    if (!wire.failed && is_numbered_in_order(directory) && directory_encode(directory))
        return true;
    directory_free(directory);
    return false;
}

void directory_free(struct directory *directory)
{
    free(directory->node_of_rank);
    free(directory->names);
    free((void *)directory->encoded.bytes);
    *directory = (struct directory){0};
}
