#include "daemon/worker/payloads.h"

#include "proto/merge.h"

/* More channels would push each other out of the cache. */
enum { MOST_PREFETCHED = 4096, CACHE_LINE = 64 };

static void begin_total(const struct local_ranks *local, struct partial *total)
{
    total->tag = local->control->config.tag;
    total->sequence = local->sequence;
    total->rejected = local->ranks[0].rejected;
    total->sender = local->control->config.node;
    total->is_mismatched = false;
    sbn_merge_begin(&total->header, local->agreement.request);
}

/* Returns whether the next rank has posted a request that agrees with those before it. */
static bool agree_on_one_more(struct local_ranks *local, struct partial *total)
{
    const struct rank_progress *at = &local->ranks[local->agreed];
    if (!at->posted || !sbn_header_is_valid(&at->request))
        return false;
    struct agreement agreement = local->agreement;
    agreement_add(&agreement, &at->request, at->rejected);
    if (!agreement_holds(&agreement))
        return false;
    local->agreement = agreement;
    /* Any ranks before this one sit out, and have added nothing. */
    if (agreement.request == &at->request)
        begin_total(local, total);
    local->agreed++;
    return true;
}

/* Returns whether some more of an incomplete request has landed. */
static bool take_more_words(struct local_ranks *local, int rank)
{
    struct rank_progress *at = &local->ranks[rank];
    struct payload_progress *payload = &local->payloads[rank];
    if (!at->is_incomplete || !sbn_words_take_more(local->segments[rank], payload->form,
                                                   at->request.channels, &payload->landed))
        return false;
    if (payload->landed == at->request.channels) {
        at->is_incomplete = false;
        at->posted_at = local->observed_at;
        local->incomplete--;
        local->last_to_post = rank;
    }
    return true;
}

/* Up to the last channel that has landed. */
static struct sbn_word_range words_from(const struct local_ranks *local, int rank, uint32_t first)
{
    const struct payload_progress *payload = &local->payloads[rank];
    return (struct sbn_word_range){local->segments[rank]->words.slots[payload->form.slot].request,
                                   payload->form.encoding, first, payload->landed};
}

static const double *plain_payload(const struct local_ranks *local, int rank)
{
    return sbn_request_slot(local->segments[rank], local->sequence)->payload;
}

/* Returns whether the request is complete. It takes a little at a time, so that the next words are
 * fetched during the arithmetic. */
static bool merge_words(struct local_ranks *local, struct partial *total)
{
    const int rank = local->merged, next = rank + 1;
    const struct rank_progress *at = &local->ranks[rank];
    do {
        const struct sbn_word_range range = words_from(local, rank, local->merged_channels);
        if (range.first == range.end)
            continue;
        if (range.first == 0 && next < local->size && local->ranks[next].is_incomplete)
            sbn_words_prefetch(local->segments[next], local->payloads[next].form,
                               at->request.channels);
        sbn_merge_add_words(&total->header, total->payload, &at->request, &range);
        local->merged_channels = range.end;
    } while (take_more_words(local, rank));
    return !at->is_incomplete;
}

bool payloads_merge(struct local_ranks *local, struct partial *total)
{
    for (; local->merged < local->size; local->merged++, local->merged_channels = 0) {
        const int rank = local->merged;
        const struct rank_progress *at = &local->ranks[rank];
        if (local->agreed == rank && !agree_on_one_more(local, total))
            return false;
        if (!local->payloads[rank].is_in_words)
            sbn_merge_add(&total->header, total->payload, &at->request, plain_payload(local, rank));
        else if (!merge_words(local, total))
            return false;
    }
    return true;
}

int payloads_find_non_finite(const struct local_ranks *local, int rank)
{
    const struct sbn_header *request = &local->ranks[rank].request;
    if (!local->payloads[rank].is_in_words)
        return sbn_find_non_finite(request, plain_payload(local, rank));
    const struct sbn_word_range range = words_from(local, rank, 0);
    return sbn_find_non_finite_word(request, &range);
}

/* Loads, since processors drop prefetch instructions once a few are outstanding. */
static void bring_into_cache(const struct sbn_slot *slot, const struct sbn_header *unchecked)
{
    size_t count = sbn_array_offset(MIN(unchecked->channels, MOST_PREFETCHED),
                                    MIN(unchecked->arrays, SBN_MAX_ARRAYS));
    for (size_t at = 0; at < count; at += CACHE_LINE / sizeof(double))
        (void)*(const volatile double *)&slot->payload[at];
}

/* Returns whether there was anything to read. */
static bool read_ahead(struct local_ranks *local, int rank)
{
    struct payload_progress *payload = &local->payloads[rank];
    const uint32_t landed = payload->landed;
    while (take_more_words(local, rank))
        continue;
    /* A worker that serves GPUs would only spin. */
    if (payload->is_in_words || payload->is_cached || !local->serves_gpus)
        return payload->landed > landed;
    bring_into_cache(sbn_request_slot(local->segments[rank], local->sequence),
                     &local->ranks[rank].request);
    payload->is_cached = true;
    return true;
}

void payloads_read_ahead(struct local_ranks *local)
{
    bool has_read = false;
    for (int rank = local->agreed; rank < local->size; rank++) {
        /* A rank that has gone must not be reported as incomplete for want of a look. */
        const struct rank_progress *at = &local->ranks[rank];
        if (at->posted && (!has_read || is_gone(at)))
            has_read |= read_ahead(local, rank);
    }
}
