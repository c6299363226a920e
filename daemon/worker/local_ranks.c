#include "daemon/worker/local_ranks.h"

#include "proto/mailbox.h"
#include "proto/merge.h"
#include "proto/segment_file.h"

#define LOCK_TIMEOUT (10 * SBN_SECOND)

/* Whoever held it has been sent SIGKILL, but may still be writing. Passed descriptors share one
 * open file, so only this kind of lock excludes anyone; closing the descriptor would drop it. */
static sbn_status lock_segment(int descriptor, struct sbn_error *error)
{
    uint64_t deadline = sbn_now() + LOCK_TIMEOUT;
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    while (fcntl(descriptor, F_SETLK, &whole) != 0) {
        if ((errno != EAGAIN && errno != EACCES) || sbn_now() > deadline)
            return sbn_fail(error, SBN_ERR_DAEMON,
                            "the worker cannot lock a rank's segment, which another process "
                            "holds: %m");
        sbn_sleep(SBN_MILLISECOND);
    }
    return SBN_OK;
}

sbn_status local_ranks_open(struct local_ranks *local, struct worker_control *control,
                            const int *segments, struct sbn_error *error)
{
    local->control = control;
    local->size = (int)control->config.ranks;
    uint64_t fewest = UINT64_MAX, most = 0;
    for (int rank = 0; rank < local->size; rank++) {
        if (sbn_segment_map(segments[rank], &local->segments[rank], error) ||
            lock_segment(segments[rank], error))
            return error->status;
        uint64_t replied = sbn_load_seq_cst(&local->segments[rank]->worker.replied);
        fewest = MIN(fewest, replied);
        most = MAX(most, replied);
    }
    control->worker.fewest_replies = fewest;
    control->worker.most_replies = most;
    return SBN_OK;
}

void local_ranks_resume(struct local_ranks *local, uint64_t sequence, bool replays)
{
    local->sequence = sequence;
    local->replays = replays;
    local->audience = NO_RANK;
    sbn_store_release(&local->control->worker.exchanges, sequence - 1);
    for (int rank = 0; rank < local->size; rank++) {
        struct sbn_segment *segment = local->segments[rank];
        local->answered[rank] = sbn_load_seq_cst(&segment->worker.replied) == sequence;
        sbn_words_clear(segment, sequence);
        sbn_announce_worker_sleep(segment, false);
        /* The last worker may have died between publishing a reply and waking the rank. */
        sbn_wake_rank(segment);
    }
}

static void copy_header(struct sbn_header *copy, const struct sbn_header *shared)
{
    memcpy(copy, shared, offsetof(struct sbn_header, layer));
    /* The compiler must use the copy's length from here on, and not read the rank's again. */
    __asm__ volatile("" ::: "memory");
    memcpy(copy->layer, shared->layer, copy->layer_length % SBN_LAYER_MAX);
}

/* Returns false if some of it has yet to land. */
static bool take_header(struct local_ranks *local, int rank)
{
    struct sbn_segment *segment = local->segments[rank];
    struct rank_progress *at = &local->ranks[rank];
    struct payload_progress *payload = &local->payloads[rank];
    const struct sbn_slot *slot = sbn_request_slot(segment, local->sequence);
    *payload = (struct payload_progress){.is_in_words =
                                             sbn_load_seq_cst(&slot->sequence) != local->sequence};
    if (!payload->is_in_words) {
        copy_header(&at->request, &slot->header);
        return true;
    }
    if (!sbn_words_read_header(segment, local->sequence, &at->request, &payload->form))
        return false;
    at->is_incomplete = sbn_header_is_valid(&at->request);
    local->incomplete += at->is_incomplete;
    local->in_words++;
    return true;
}

static bool observe_departure(struct local_ranks *local, int rank)
{
    const struct sbn_segment *segment = local->segments[rank];
    struct rank_progress *at = &local->ranks[rank];
    uint8_t departure = sbn_load_seq_cst(&local->control->commands.departures[rank]);
    bool abandoned = sbn_load_seq_cst(&segment->rank.abandoned);
    bool changed = departure != at->departure || abandoned != at->abandoned;
    at->departure = departure;
    at->abandoned = abandoned;
    return changed;
}

static bool observe_post(struct local_ranks *local, int rank, uint64_t now)
{
    struct sbn_segment *segment = local->segments[rank];
    struct rank_progress *at = &local->ranks[rank];
    uint64_t posted = sbn_load_seq_cst(&segment->rank.posted);
    /* After `posted`: with a post, this is the count that belongs to it. In a replay it may be a
     * later one, but the counts have been compared before. */
    uint64_t rejected = local->replays ? 0 : sbn_load_seq_cst(&segment->rank.rejected);
    bool changed = rejected != at->rejected;
    at->rejected = rejected;
    if (posted != local->sequence && !(local->answered[rank] && posted == local->sequence + 1)) {
        bool out_of_turn = posted != local->sequence - 1;
        changed |= out_of_turn != at->out_of_turn;
        at->out_of_turn = out_of_turn;
        return changed;
    }
    if (!take_header(local, rank))
        return false;
    at->posted = true;
    /* The worker may have slept through the post. */
    uint64_t since = sbn_load_seq_cst(&segment->rank.waits_since);
    at->posted_at = since > local->observed_at && since < now ? since : now;
    local->posted++;
    local->last_to_post = rank;
    uint64_t gpu = sbn_load_seq_cst(&segment->rank.gpu);
    local->gpus_changed |= gpu != local->gpus[rank];
    local->gpus[rank] = gpu;
    return true;
}

bool local_ranks_observe(struct local_ranks *local, uint64_t now)
{
    bool changed = false;
    for (int rank = 0; rank < local->size; rank++) {
        /* In this order: a rank that posted and then went must not seem to have gone without. */
        changed |= observe_departure(local, rank);
        if (!local->ranks[rank].posted)
            changed |= observe_post(local, rank, now);
    }
    local->observed_at = now;
    return changed;
}

static void publish_gpu_use(struct local_ranks *local)
{
    const struct worker_config *config = &local->control->config;
    for (int rank = 0; rank < local->size; rank++) {
        if (!local->gpus[rank])
            continue;
        uint32_t numa_node = sbn_load_seq_cst(&local->segments[rank]->rank.gpu_numa_node) - 1;
        local->gpu_numa_nodes |= numa_node < 64 ? UINT64_C(1) << numa_node : 0;
        local->serves_gpus = true;
        int users = uses_nccl(config) && local->gpus[rank] == sbn_gpu_digest(config->gpu);
        for (int other = 0; other < local->size; other++)
            users += local->gpus[other] == local->gpus[rank];
        uint8_t use = users == 1 ? SBN_GPU_EXCLUSIVE : SBN_GPU_SHARED;
        sbn_store_release(&local->segments[rank]->worker.gpu_use, use);
        sbn_store_release(&local->control->worker.gpu_use[rank], use);
    }
    local->gpus_changed = false;
}

static void reply_to(const struct local_ranks *local, int rank, const struct partial *total,
                     const uint64_t *words)
{
    /* A rank may be reading a reply that is published. */
    if (local->answered[rank])
        return;
    struct sbn_segment *segment = local->segments[rank];
    uint32_t arrays = total->header.arrays;
    if (local->ranks[rank].request.skips_variance)
        arrays = MIN(arrays, SBN_VARIANCE);
    memcpy(&segment->reply.header, &total->header, offsetof(struct sbn_header, layer));
    segment->reply.header.layer_length = 0;
    if (local->payloads[rank].is_in_words)
        sbn_words_reply(segment, local->sequence, local->payloads[rank].form, &total->header,
                        words);
    else
        memcpy(segment->reply.payload, total->payload,
               sbn_array_offset(total->header.channels, arrays) * sizeof(double));
    sbn_publish_reply(segment, local->sequence);
}

void local_ranks_reply(struct local_ranks *local, const struct partial *total,
                       const uint64_t *words)
{
    /* Before the replies, so that a rank that has its reply finds these up to date. */
    if (local->gpus_changed)
        publish_gpu_use(local);
    sbn_store_release(&local->control->worker.exchanges, local->sequence);

    /* The rank that came last is likely to hold up the next exchange too. */
    reply_to(local, local->last_to_post, total, words);
    for (int rank = 0; rank < local->size; rank++)
        if (rank != local->last_to_post)
            reply_to(local, rank, total, words);

    /* Only now, since a rank that wakes may take this core. */
    for (int rank = 0; rank < local->size; rank++) {
        sbn_wake_rank(local->segments[rank]);
        local->answered[rank] = false;
        local->ranks[rank].posted = false;
    }
    local->rejected = total->rejected;
    local->replays = false;
    local->posted = local->in_words = local->agreed = local->merged = 0;
    local->agreement = (struct agreement){0};
    local->sequence++;
    for (int rank = 0; rank < local->size; rank++)
        sbn_words_clear(local->segments[rank], local->sequence);
}

uint64_t layer_hash_of(const struct sbn_header *request)
{
    uint64_t hash = hash_text(request->layer, request->layer_length);
    return hash * 2 + (request->operation == SBN_OP_SUMS);
}

void local_ranks_announce_sleep(struct local_ranks *local, int audience)
{
    for (int rank = 0; rank < local->size; rank++) {
        bool hears = audience == ALL_RANKS || audience == rank;
        if (hears || local->audience == ALL_RANKS || local->audience == rank)
            sbn_announce_worker_sleep(local->segments[rank], hears);
    }
    local->audience = audience;
}

bool local_ranks_may_post_silently(const struct local_ranks *local)
{
    for (int rank = 0; rank < local->size; rank++)
        if (local->ranks[rank].departure == PRESENT &&
            sbn_may_post_silently(local->segments[rank], local->sequence - 1))
            return true;
    return false;
}

uint64_t local_ranks_all_wait_since(const struct local_ranks *local)
{
    uint64_t last = 0;
    for (int rank = 0; rank < local->size; rank++) {
        const struct sbn_segment *segment = local->segments[rank];
        if (sbn_load_seq_cst(&segment->rank.posted) < local->sequence)
            return SBN_NEVER;
        uint64_t since = sbn_load_seq_cst(&segment->rank.waits_since);
        last = MAX(last, since);
    }
    return last;
}

int local_ranks_working_on(const struct local_ranks *local, int cpu)
{
    for (int rank = 0; rank < local->size; rank++) {
        const struct sbn_segment *segment = local->segments[rank];
        if (!is_gone(&local->ranks[rank]) && sbn_load_seq_cst(&segment->rank.cpu) == cpu &&
            (!local->ranks[rank].posted ||
             sbn_load_seq_cst(&segment->rank.waits_since) == SBN_NEVER))
            return rank;
    }
    return NO_RANK;
}
