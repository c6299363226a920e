/* What a GPU stores to post a header in words, for tests that play one. */
#pragma once

#include "proto/util/atomic.h"
#include "proto/words.h"

static inline void post_header_words(struct sbn_segment *segment, uint64_t sequence,
                                     const struct sbn_header *header, struct sbn_word_form form)
{
    for (uint32_t i = 0; i < sbn_count_header_words(header); i++)
        sbn_store_release(&segment->words.headers[sequence & 1][i],
                          sbn_header_word(header, header->count, form, sequence, i));
    sbn_store_release(&segment->rank.posted, sequence);
}
