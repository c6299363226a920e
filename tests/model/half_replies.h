/* Leaves a node's segments as a worker would that was killed somewhere in a reply. */
#pragma once

#include "daemon/worker/local_ranks.h"
#include "tests/model/world.h"

struct before_reply {
    uint64_t replied;
    struct {
        struct sbn_slot_use use;
        uint64_t request[2 * WORLD_CHANNELS], reply[2 * WORLD_CHANNELS], count;
    } slots[SBN_WORD_SLOTS];
};

/* Before a step that may reply, and after one that has. Both take an array with a place a rank. */
void remember_segments(const struct local_ranks *local, struct before_reply *before);
void undo_part_of_the_reply(const struct local_ranks *local, const struct before_reply *before);
