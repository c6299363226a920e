#include "tests/model/half_replies.h"

void remember_segments(const struct local_ranks *local, struct before_reply *before)
{
    for (int rank = 0; rank < local->size; rank++, before++) {
        const struct sbn_segment *segment = local->segments[rank];
        before->replied = segment->worker.replied;
        for (int i = 0; i < SBN_WORD_SLOTS; i++) {
            const struct sbn_word_slot *slot = &segment->words.slots[i];
            before->slots[i].use = segment->worker.uses[i];
            memcpy(before->slots[i].request, slot->request, sizeof before->slots[i].request);
            memcpy(before->slots[i].reply, slot->reply, sizeof before->slots[i].reply);
            before->slots[i].count = slot->count;
        }
    }
}

static void undo_some(uint64_t *words, const uint64_t *before, int count)
{
    for (int i = 0; i < count; i++)
        if (random_below(&world.random, 2))
            words[i] = before[i];
}

void undo_part_of_the_reply(const struct local_ranks *local, const struct before_reply *before)
{
    const int answered = random_below(&world.random, local->size + 1);
    for (int rank = 0; rank < local->size; rank++, before++) {
        struct sbn_segment *segment = local->segments[rank];
        if (rank >= answered)
            segment->worker.replied = before->replied;
        for (int i = 0; i < SBN_WORD_SLOTS; i++) {
            struct sbn_word_slot *slot = &segment->words.slots[i];
            const bool was_cleared =
                before->slots[i].use.sequence && !segment->worker.uses[i].sequence;
            if (was_cleared)
                segment->worker.uses[i] = before->slots[i].use;
            if (!was_cleared && rank < answered)
                continue;
            undo_some(slot->request, before->slots[i].request, 2 * WORLD_CHANNELS);
            undo_some(slot->reply, before->slots[i].reply, 2 * WORLD_CHANNELS);
            undo_some(&slot->count, &before->slots[i].count, 1);
        }
    }
}
