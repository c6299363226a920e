#include "daemon/worker/hub.h"

#include "proto/atomic.h"
#include "proto/clock.h"
#include "proto/handshake.h"
#include "proto/merge.h"
#include "proto/segment_file.h"

#include <sodium.h>
#include <string.h>

static void enrol(struct hub *hub)
{
    int size = hub->round.size;
    uint8_t nonces[SBN_MAX_NODE_RANKS][sizeof hub->segments[0]->identity.nonce] = {{0}};
    uint8_t roster[sizeof hub->segments[0]->membership.roster];
    for (int rank = 0; rank < size; rank++)
        memcpy(nonces[rank], hub->segments[rank]->identity.nonce, sizeof nonces[rank]);
    crypto_generichash(roster, sizeof roster, (const uint8_t *)nonces, size * sizeof *nonces, NULL,
                       0);
    for (int rank = 0; rank < size; rank++) {
        struct sbn_segment *segment = hub->segments[rank];
        memcpy(segment->membership.roster, roster, sizeof roster);
        segment->membership.rank = rank;
        segment->membership.size = size;
        sbn_store(&segment->membership.epoch, 1);
    }
}

sbn_status hub_open(struct hub *hub, struct board *board, struct sbn_error *error)
{
    hub->board = board;
    hub->round.sequence = 1;
    hub->round.host = board->host;
    for (int rank = 0; rank < board->size; rank++) {
        if (sbn_segment_map(WORKER_FIRST_SEGMENT + rank, &hub->segments[rank], error))
            return error->status;
        const struct sbn_segment *segment = hub->segments[rank];
        uint64_t timeout = sbn_load(&segment->identity.timeout_ns);
        hub->round.ranks[rank] = (struct attendance){
            .pid = board->ranks[rank].pid,
            .timeout_ns = timeout < SBN_LONGEST_TIMEOUT ? timeout : SBN_LONGEST_TIMEOUT,
            .rejection = &segment->rejection,
        };
        hub->round.size++;
    }
    if (sodium_init() < 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the worker cannot start libsodium");
    enrol(hub);
    return SBN_OK;
}

static void copy_header(struct sbn_header *copy, const struct sbn_header *shared)
{
    memcpy(copy, shared, offsetof(struct sbn_header, layer));
    /* The compiler must use the copy's length from here on, and not read the rank's again. */
    __asm__ volatile("" ::: "memory");
    memcpy(copy->layer, shared->layer, copy->layer_length % SBN_LAYER_MAX);
}

static bool observe_rank(struct hub *hub, int rank, uint64_t now)
{
    struct sbn_segment *segment = hub->segments[rank];
    struct attendance *at = &hub->round.ranks[rank];
    uint64_t sequence = hub->round.sequence;

    /* Before `posted`: a rank that posted and then went must not seem to have gone without. */
    at->departure = sbn_load(&hub->board->ranks[rank].departure);
    at->abandonment = sbn_load(&segment->rank.abandoned) ? &segment->abandonment : NULL;
    at->gpu_timed_out = sbn_load(&segment->rank.gpu_timed_out);
    if (at->posted)
        return false;

    uint64_t posted = sbn_load(&segment->rank.posted);
    /* After `posted`: with a post, this is the count that belongs to it. */
    at->rejected = sbn_load(&segment->rank.rejected);
    if (posted != sequence) {
        at->out_of_turn = posted != sequence - 1;
        return false;
    }
    at->posted = true;
    at->posted_at = now;
    copy_header(&at->request, &sbn_request_slot(segment, sequence)->header);
    uint64_t gpu = sbn_load(&segment->rank.gpu);
    hub->gpus_changed |= gpu != hub->gpus[rank];
    hub->gpus[rank] = gpu;
    return true;
}

bool hub_observe(struct hub *hub, uint64_t now)
{
    bool news = false;
    for (int rank = 0; rank < hub->round.size; rank++)
        news |= observe_rank(hub, rank, now);
    return news;
}

static void publish_gpu_use(struct hub *hub)
{
    for (int rank = 0; rank < hub->round.size; rank++) {
        if (!hub->gpus[rank])
            continue;
        int users = 0;
        for (int other = 0; other < hub->round.size; other++)
            users += hub->gpus[other] == hub->gpus[rank];
        uint32_t use = users == 1 ? SBN_GPU_EXCLUSIVE : SBN_GPU_SHARED;
        sbn_store(&hub->segments[rank]->worker.gpu_use, use);
        sbn_store(&hub->board->ranks[rank].gpu_use, use);
    }
    hub->gpus_changed = false;
}

void hub_serve(struct hub *hub, const struct sbn_header *request)
{
    struct round *round = &hub->round;
    struct sbn_slot *total = &hub->total;
    sbn_merge_begin(total, request);
    for (int rank = 0; rank < round->size; rank++)
        sbn_merge_add(total, &round->ranks[rank].request,
                      sbn_request_slot(hub->segments[rank], round->sequence)->payload);
    sbn_merge_finish(total);

    /* Before the replies, so that a rank that has its reply finds these up to date. */
    if (hub->gpus_changed)
        publish_gpu_use(hub);
    sbn_store(&hub->board->waiting_since, 0);
    sbn_store(&hub->board->exchanges, round->sequence);

    size_t size = sbn_array_offset(total->header.channels, total->header.arrays) * sizeof(double);
    for (int rank = 0; rank < round->size; rank++) {
        struct sbn_segment *segment = hub->segments[rank];
        memcpy(&segment->reply.header, &total->header, offsetof(struct sbn_header, layer));
        memcpy(segment->reply.payload, total->payload, size);
        sbn_publish_reply(segment, round->sequence);
        round->ranks[rank].posted = false;
    }
    round->sequence++;
}

void hub_fail(struct hub *hub, const struct sbn_error *failure)
{
    /* The board first: ranks that hear may all leave, and then the daemon ends this process. */
    hub->board->failure = *failure;
    sbn_store(&hub->board->failed, 1);
    for (int rank = 0; rank < hub->round.size; rank++)
        sbn_publish_failure(hub->segments[rank], failure);
}

void hub_announce_sleep(struct hub *hub, bool sleeps)
{
    for (int rank = 0; rank < hub->round.size; rank++)
        sbn_announce_worker_sleep(hub->segments[rank], sleeps);
}

bool hub_expects_silent_posts(const struct hub *hub)
{
    for (int rank = 0; rank < hub->round.size; rank++) {
        const struct attendance *at = &hub->round.ranks[rank];
        if (at->departure == PRESENT &&
            sbn_may_post_silently(hub->segments[rank], hub->round.sequence - 1))
            return true;
    }
    return false;
}
