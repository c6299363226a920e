/* Turns the ranks' requests into the reply.
 *
 * The result depends on the requests and their order alone. Every step is one IEEE operation, and
 * none may be fused or reordered: the bits are part of the protocol. */
#pragma once

#include "proto/encoding.h"
#include "proto/segment.h"

#include <stdbool.h>

/* Whether an untrusted header, already copied, is safe to act on. */
bool sbn_header_is_valid(const struct sbn_header *header);

/* Whether two requests belong to the same exchange. */
bool sbn_headers_agree(const struct sbn_header *a, const struct sbn_header *b);

/* Chooses the widest vectors that the processor has, up to `widest`, which is NULL or a value of
 * SYNCBN_CPU. Returns their name. Until then the merge is portable. No thread may be merging. */
const char *sbn_merge_choose(const char *widest);

/* A total is a header and a payload. Until it is finished it has at most two arrays: for moments,
 * the mean and the sum of squared deviations. */

/* Starts an empty total for the exchange that `request` belongs to. */
void sbn_merge_begin(struct sbn_header *total, const struct sbn_header *request);

/* Adds a valid, agreeing request. The counts must not overflow. */
void sbn_merge_add(struct sbn_header *total, double *payload, const struct sbn_header *request,
                   const double *request_payload);

/* Some channels of a request that came as words. */
struct sbn_word_range {
    const uint64_t *words; /* of channel 0 */
    enum sbn_encoding encoding;
    uint32_t first, end;
};

/* The same for such a request, in ranges that follow each other. The last completes it. */
void sbn_merge_add_words(struct sbn_header *total, double *payload,
                         const struct sbn_header *request, const struct sbn_word_range *range);

/* The same for another unfinished total, such as another node's. */
void sbn_merge_combine(struct sbn_header *total, double *payload, const struct sbn_header *part,
                       const double *part_payload);

/* Makes the total a reply. Returns false if it held an infinity or a NaN. */
bool sbn_merge_finish(struct sbn_header *total, double *payload);

/* The same, for a reply in words, of which each channel gets two. The total stays unfinished. */
bool sbn_merge_encode(const struct sbn_header *total, const double *payload, uint64_t *words);

/* The lowest channel in which a valid request holds an infinity or a NaN, or -1. */
int sbn_find_non_finite(const struct sbn_header *header, const double *payload);
int sbn_find_non_finite_word(const struct sbn_header *header, const struct sbn_word_range *range);
