/* The handshake in which each word is its own flag, so that a GPU needs no fence and only two trips
 * over the bus. This is the worker's side. kernels/cuda/post.cuh and receive.cuh are the GPU's.
 *
 * Only aligned 8-byte words are atomic, and a GPU's stores land in any order. A kernel stores the
 * header and `posted` when it starts, and each tile stores its channels when it has them. The
 * worker waits for every word, stores the reply's words, and then `replied`. A tile goes on as soon
 * as it has its own words, but the kernel does not end before `replied`, so the counters mean what
 * they mean for a host. These rules keep an old word from being taken for a new one:
 *
 * - Each word of a header holds half of the exchange's number. All other words are 0 until written.
 * - The GPU uses three slots in turn. The worker clears the slot of exchange s after reply s+1.
 * Only then is it certain that every rank holds reply s, and the GPU cannot be back before reply
 * s+2.
 * - The segment says which slots are yet to be cleared, so a new worker can finish the job.
 *
 * A new worker may write a reply that is partly there, since the bits are the same. */
#pragma once

#include "proto/encoding.h"
#include "proto/segment.h"

/* What a header's first word says about the words that belong to it. */
struct sbn_word_form {
    uint32_t slot;
    enum sbn_encoding encoding;
};

SBN_INLINE uint32_t sbn_count_header_words(const struct sbn_header *header)
{
    return 1 + (uint32_t)(sbn_header_size(header) + 3) / 4;
}

/* The form comes first, and then the header, 4 bytes at a time. A GPU may know another `count`. */
SBN_INLINE uint64_t sbn_header_word(const struct sbn_header *header, uint64_t count,
                                    struct sbn_word_form form, uint64_t sequence, uint32_t index)
{
    const uint32_t at = 4 * index - 4, in_count = at - (uint32_t)offsetof(struct sbn_header, count);
    uint32_t bytes = form.slot | (uint32_t)form.encoding << 16;
    if (in_count < sizeof count)
        bytes = (uint32_t)(count >> 8 * in_count);
    else if (index > 0)
        memcpy(&bytes, __builtin_assume_aligned((const char *)header + at, 4), 4);
    return sequence << 32 | bytes;
}

/* Copies the header of a posted exchange. Returns false if some of it has yet to land. The form is
 * always safe to use: if the rank's is not, the header is made invalid. */
bool sbn_words_read_header(const struct sbn_segment *segment, uint64_t sequence,
                           struct sbn_header *header, struct sbn_word_form *form);

/* `landed` counts the first channels of a request that are known to have landed, and is below
 * `channels`. Returns whether it has raised that, which it does by a few at most. */
bool sbn_words_take_more(const struct sbn_segment *segment, struct sbn_word_form form,
                         uint32_t channels, uint32_t *landed);

/* Starts to bring the beginning of a request into the cache. */
void sbn_words_prefetch(const struct sbn_segment *segment, struct sbn_word_form form,
                        uint32_t channels);

/* Stores the result of sbn_merge_encode. The worker must then publish the reply. */
void sbn_words_reply(struct sbn_segment *segment, uint64_t sequence, struct sbn_word_form form,
                     const struct sbn_header *total, const uint64_t *words);

/* Clears the slots that no exchange from `sequence` on can need. It must precede that one's reply.
 */
void sbn_words_clear(struct sbn_segment *segment, uint64_t sequence);
