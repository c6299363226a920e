#include "daemon/worker/hub.h"

#include "proto/atomic.h"
#include "proto/clock.h"
#include "proto/handshake.h"
#include "proto/merge.h"
#include "proto/segment_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <uthash.h>

#define LOCK_PATIENCE (10 * SBN_SECOND)

/* Whoever held it has been sent SIGKILL, but may still be writing. Passed descriptors share one
 * open file, so only this kind of lock excludes anyone; closing the descriptor would drop it. */
static sbn_status lock_segment(int descriptor, struct sbn_error *error)
{
    uint64_t deadline = sbn_now() + LOCK_PATIENCE;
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

sbn_status hub_open(struct hub *hub, struct board *board, const int *segments,
                    struct sbn_error *error)
{
    hub->board = board;
    hub->size = (int)board->assignment.ranks;
    uint64_t fewest = UINT64_MAX, most = 0;
    for (int rank = 0; rank < hub->size; rank++) {
        if (sbn_segment_map(segments[rank], &hub->segments[rank], error) ||
            lock_segment(segments[rank], error))
            return error->status;
        uint64_t replied = sbn_load(&hub->segments[rank]->worker.replied);
        fewest = MIN(fewest, replied);
        most = MAX(most, replied);
    }
    board->worker.fewest_replies = fewest;
    board->worker.most_replies = most;
    return SBN_OK;
}

void hub_resume(struct hub *hub, uint64_t sequence, bool replays)
{
    hub->sequence = sequence;
    hub->replays = replays;
    sbn_store(&hub->board->worker.exchanges, sequence - 1);
    for (int rank = 0; rank < hub->size; rank++) {
        struct sbn_segment *segment = hub->segments[rank];
        hub->answered[rank] = sbn_load(&segment->worker.replied) == sequence;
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

static bool observe_departure(struct hub *hub, int rank)
{
    const struct sbn_segment *segment = hub->segments[rank];
    struct attendance *at = &hub->ranks[rank];
    uint8_t departure = sbn_load(&hub->board->orders.departures[rank]);
    bool abandoned = sbn_load(&segment->rank.abandoned);
    bool gpu_timed_out = sbn_load(&segment->rank.gpu_timed_out);
    bool changed = departure != at->departure || abandoned != at->abandoned ||
                   gpu_timed_out != at->gpu_timed_out;
    at->departure = departure;
    at->abandoned = abandoned;
    at->gpu_timed_out = gpu_timed_out;
    return changed;
}

static bool observe_post(struct hub *hub, int rank, uint64_t now)
{
    struct sbn_segment *segment = hub->segments[rank];
    struct attendance *at = &hub->ranks[rank];
    uint64_t posted = sbn_load(&segment->rank.posted);
    /* After `posted`: with a post, this is the count that belongs to it. In a replay it may be a
     * later one, but the counts have been compared before. */
    uint64_t rejected = hub->replays ? 0 : sbn_load(&segment->rank.rejected);
    bool changed = rejected != at->rejected;
    at->rejected = rejected;
    if (posted != hub->sequence && !(hub->answered[rank] && posted == hub->sequence + 1)) {
        bool out_of_turn = posted != hub->sequence - 1;
        changed |= out_of_turn != at->out_of_turn;
        at->out_of_turn = out_of_turn;
        return changed;
    }
    at->posted = true;
    at->posted_at = now;
    hub->posted++;
    copy_header(&at->request, &sbn_request_slot(segment, hub->sequence)->header);
    uint64_t gpu = sbn_load(&segment->rank.gpu);
    hub->gpus_changed |= gpu != hub->gpus[rank];
    hub->gpus[rank] = gpu;
    return true;
}

bool hub_observe(struct hub *hub, uint64_t now)
{
    bool changed = false;
    for (int rank = 0; rank < hub->size; rank++) {
        /* In this order: a rank that posted and then went must not seem to have gone without. */
        changed |= observe_departure(hub, rank);
        if (!hub->ranks[rank].posted)
            changed |= observe_post(hub, rank, now);
    }
    return changed;
}

/* Returns what the exchange is about, or NULL if the ranks do not agree on that. */
static const struct sbn_header *find_agreement(const struct hub *hub)
{
    const struct sbn_header *request = &hub->ranks[0].request;
    uint64_t count = 0;
    for (int rank = 0; rank < hub->size; rank++) {
        const struct attendance *at = &hub->ranks[rank];
        if (!sbn_header_is_valid(&at->request) || !sbn_headers_agree(request, &at->request) ||
            at->rejected != hub->ranks[0].rejected ||
            __builtin_add_overflow(count, at->request.count, &count))
            return NULL;
        if (request->operation == SBN_OP_SIT_OUT)
            request = &at->request;
    }
    return request;
}

bool hub_merge(const struct hub *hub, struct partial *total)
{
    const struct sbn_header *request = find_agreement(hub);
    if (!request)
        return false;
    total->tag = hub->board->assignment.tag;
    total->sequence = hub->sequence;
    total->rejected = hub->ranks[0].rejected;
    total->sender = hub->board->assignment.node;
    total->spoiled = false;
    sbn_merge_begin(&total->header, request);
    for (int rank = 0; rank < hub->size; rank++)
        sbn_merge_add(&total->header, total->payload, &hub->ranks[rank].request,
                      sbn_request_slot(hub->segments[rank], hub->sequence)->payload);
    return true;
}

static void publish_gpu_use(struct hub *hub)
{
    const struct assignment *assignment = &hub->board->assignment;
    bool uses_nccl = assignment->nodes > 1 && assignment->transport == TRANSPORT_NCCL;
    for (int rank = 0; rank < hub->size; rank++) {
        if (!hub->gpus[rank])
            continue;
        uint32_t numa_node = sbn_load(&hub->segments[rank]->rank.gpu_numa_node) - 1;
        hub->gpu_numa_nodes |= numa_node < 64 ? UINT64_C(1) << numa_node : 0;
        hub->serves_gpus = true;
        int users = uses_nccl && hub->gpus[rank] == sbn_gpu_digest(assignment->gpu);
        for (int other = 0; other < hub->size; other++)
            users += hub->gpus[other] == hub->gpus[rank];
        uint8_t use = users == 1 ? SBN_GPU_EXCLUSIVE : SBN_GPU_SHARED;
        sbn_store(&hub->segments[rank]->worker.gpu_use, use);
        sbn_store(&hub->board->worker.gpu_use[rank], use);
    }
    hub->gpus_changed = false;
}

bool hub_reply(struct hub *hub, struct partial *total)
{
    struct sbn_header *header = &total->header;
    if (total->spoiled || (header->operation == SBN_OP_MOMENTS && header->count == 1))
        return false;
    sbn_merge_finish(header, total->payload);
    header->layer_length = 0;

    /* Before the replies, so that a rank that has its reply finds these up to date. */
    if (hub->gpus_changed)
        publish_gpu_use(hub);
    sbn_store(&hub->board->worker.exchanges, hub->sequence);

    for (int rank = 0; rank < hub->size; rank++) {
        struct sbn_segment *segment = hub->segments[rank];
        /* A rank may be reading a reply that is published. */
        if (!hub->answered[rank]) {
            memcpy(&segment->reply.header, header, offsetof(struct sbn_header, layer));
            uint32_t arrays = header->arrays;
            if (hub->ranks[rank].request.skips_variance)
                arrays = MIN(arrays, SBN_VARIANCE);
            memcpy(segment->reply.payload, total->payload,
                   sbn_array_offset(header->channels, arrays) * sizeof(double));
            sbn_publish_reply(segment, hub->sequence);
        }
        hub->answered[rank] = false;
        hub->ranks[rank].posted = false;
    }
    hub->rejected = total->rejected;
    hub->replays = false;
    hub->posted = 0;
    hub->sequence++;
    return true;
}

uint64_t hub_layer_hash(const struct sbn_header *request)
{
    unsigned hash;
    HASH_VALUE(request->layer, request->layer_length, hash);
    return (uint64_t)hash * 2 + (request->operation == SBN_OP_SUMS);
}

void hub_announce_sleep(struct hub *hub, bool sleeps)
{
    for (int rank = 0; rank < hub->size; rank++)
        sbn_announce_worker_sleep(hub->segments[rank], sleeps);
}

bool hub_expects_silent_posts(const struct hub *hub)
{
    for (int rank = 0; rank < hub->size; rank++)
        if (hub->ranks[rank].departure == PRESENT &&
            sbn_may_post_silently(hub->segments[rank], hub->sequence - 1))
            return true;
    return false;
}

uint64_t hub_all_wait_since(const struct hub *hub)
{
    uint64_t last = 0;
    for (int rank = 0; rank < hub->size; rank++) {
        const struct sbn_segment *segment = hub->segments[rank];
        if (sbn_load(&segment->rank.posted) < hub->sequence)
            return SBN_NEVER;
        uint64_t since = sbn_load(&segment->rank.waits_since);
        last = MAX(last, since);
    }
    return last;
}

bool hub_has_rank_on(const struct hub *hub, int cpu)
{
    for (int rank = 0; rank < hub->size; rank++)
        if (sbn_load(&hub->segments[rank]->rank.cpu) == cpu)
            return true;
    return false;
}
