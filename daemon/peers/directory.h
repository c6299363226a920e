/* Which rank is on which node, and who those are. Nodes are numbered in the order of their lowest
 * ranks, so the numbers depend on the placement alone. */
#pragma once

#include "daemon/common/epoch.h"
#include "daemon/peers/wire.h"

struct node_name {
    char host[HOST_NAME_SIZE];
    struct address address; /* its daemon's; the port is 0 outside a cluster */
};

/* Zeros while there is none. It owns the three arrays. */
struct directory {
    uint32_t size, nodes;
    uint16_t *node_of_rank;
    struct node_name *names;
    struct span encoded;
};

/* All return false if memory runs out, and leave something that may be freed. */

/* Makes room for the caller to fill in, and then to encode. */
bool directory_create(struct directory *directory, uint32_t size, uint32_t nodes);
bool directory_encode(struct directory *directory);

/* Also false for bytes that are no directory of `size` ranks. */
bool directory_decode(struct directory *directory, struct span encoded, uint32_t size);

void directory_free(struct directory *directory);
