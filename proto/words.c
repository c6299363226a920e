#include "proto/words.h"

#include "proto/util/atomic.h"
#include "proto/util/vectors.h"

#include <sys/param.h>

enum { LINE_WORDS = 8 };

/* A look is short enough to poll with. The processor's own prefetching starts too late for so few
 * lines, and stops at each page. */
enum { CHANNELS_A_LOOK = 128, CHANNELS_AHEAD = 512 };

/* Returns false unless all have landed. */
static bool read_header_words(const uint64_t *words, uint64_t sequence, uint32_t first,
                              uint32_t end, uint32_t *bytes)
{
    for (uint32_t i = first; i < end; i++) {
        uint64_t word = sbn_load_seq_cst(&words[i]);
        bytes[i] = (uint32_t)word;
        if (word >> 32 != (uint32_t)sequence)
            return false;
    }
    return true;
}

bool sbn_words_read_header(const struct sbn_segment *segment, uint64_t sequence,
                           struct sbn_header *header, struct sbn_word_form *form)
{
    enum { BEFORE_THE_NAME = 1 + offsetof(struct sbn_header, layer) / 4 };
    const uint64_t *words = segment->words.headers[sequence & 1];
    uint32_t bytes[SBN_HEADER_WORDS];
    if (!read_header_words(words, sequence, 0, BEFORE_THE_NAME, bytes))
        return false;
    memcpy(header, bytes + 1, offsetof(struct sbn_header, layer));
    uint32_t slot = bytes[0] & 0xffff, encoding = bytes[0] >> 16;
    if (slot >= SBN_WORD_SLOTS || encoding >= SBN_ENCODINGS ||
        header->layer_length >= SBN_LAYER_MAX || header->operation == SBN_OP_SIT_OUT) {
        *form = (struct sbn_word_form){0};
        *header = (struct sbn_header){0};
        return true;
    }
    *form = (struct sbn_word_form){slot, encoding};
    if (!read_header_words(words, sequence, BEFORE_THE_NAME, sbn_count_header_words(header), bytes))
        return false;
    memcpy(header->layer, bytes + BEFORE_THE_NAME, header->layer_length);
    return true;
}

/* With no branch for each word. */
WIDEST_VECTORS static bool has_zero(const uint64_t *words, size_t count)
{
    uint64_t borrows = 0;
    for (size_t i = 0; i < count; i++)
        borrows |= (words[i] - 1) & ~words[i];
    return borrows >> 63;
}

static void prefetch(const struct sbn_segment *segment, struct sbn_word_form form, uint32_t first,
                     uint32_t end)
{
    enum { FOR_READING = 0, INTO_L2 = 2 };
    const uint32_t each = sbn_words_per_channel(form.encoding);
    for (uint32_t at = first * each; at < end * each; at += LINE_WORDS)
        __builtin_prefetch(&segment->words.slots[form.slot].request[at], FOR_READING, INTO_L2);
}

void sbn_words_prefetch(const struct sbn_segment *segment, struct sbn_word_form form,
                        uint32_t channels)
{
    prefetch(segment, form, 0, MIN(channels, CHANNELS_AHEAD));
}

bool sbn_words_take_more(const struct sbn_segment *segment, struct sbn_word_form form,
                         uint32_t channels, uint32_t *landed)
{
    const uint32_t each = sbn_words_per_channel(form.encoding);
    const uint32_t first = *landed, end = MIN(first + CHANNELS_A_LOOK, channels);
    if (has_zero(segment->words.slots[form.slot].request + first * each, (end - first) * each))
        return false;
    /* The merge must not read a word sooner than this did. */
    sbn_acquire_fence();
    prefetch(segment, form, first ? first + CHANNELS_AHEAD : end,
             MIN(end + CHANNELS_AHEAD, channels));
    *landed = end;
    return true;
}

/* Unlike memcpy, it never stores part of a word. It copies whole lines. */
WIDEST_VECTORS static void copy_words(uint64_t *to, const uint64_t *from, size_t count)
{
    typedef uint64_t line __attribute__((vector_size(LINE_WORDS * sizeof(uint64_t)), may_alias));
    for (size_t i = 0; i < count; i += LINE_WORDS)
        *(volatile line *)&to[i] = *(const line *)&from[i];
}

void sbn_words_reply(struct sbn_segment *segment, uint64_t sequence, struct sbn_word_form form,
                     const struct sbn_header *total, const uint64_t *words)
{
    struct sbn_word_slot *slot = &segment->words.slots[form.slot];
    struct sbn_slot_use *use = &segment->worker.uses[form.slot];
    use->request_words = total->channels * sbn_words_per_channel(form.encoding);
    use->reply_words = roundup(2 * total->channels, LINE_WORDS);
    sbn_store_release(&use->sequence, sequence);
    copy_words(slot->reply, words, 2 * total->channels);
    sbn_store_release(&slot->count, sbn_encode_count(total->count));
}

void sbn_words_clear(struct sbn_segment *segment, uint64_t sequence)
{
    for (int index = 0; index < SBN_WORD_SLOTS; index++) {
        struct sbn_word_slot *slot = &segment->words.slots[index];
        struct sbn_slot_use *use = &segment->worker.uses[index];
        uint64_t used_by = sbn_load_seq_cst(&use->sequence);
        if (used_by == 0 || used_by + 2 > sequence)
            continue;
        /* The rank could have changed these. */
        size_t request_words = sbn_load_seq_cst(&use->request_words);
        size_t reply_words = sbn_load_seq_cst(&use->reply_words);
        memset(slot->request, 0, MIN(request_words * sizeof(uint64_t), sizeof slot->request));
        memset(slot->reply, 0, MIN(reply_words * sizeof(uint64_t), sizeof slot->reply));
        slot->count = 0;
        /* Last, in case this worker dies. The GPU must see the zeros before the next reply. */
        sbn_store_seq_cst(&use->sequence, 0);
    }
}
