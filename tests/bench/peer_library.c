/* An imitated GPU, for the other ranks of a PyTorch benchmark on one real GPU. gpu_peers.py calls
 * this. A peer first records which layers the real rank runs, and then posts for them again and
 * again. Both end when the real rank sits out. */
#include "proto/mailbox.h"
#include "proto/segment_file.h"
#include "proto/util/clock.h"
#include "tests/bench/imitation.h"
#include "tests/support/expect.h"

#include <fcntl.h>

enum { MOST_EXCHANGES = 1024 };

struct peer {
    syncbn_group *group;
    struct imitation imitation;
    struct sbn_segment *real;
    bool in_words;
    struct sbn_header layers[MOST_EXCHANGES];
    int count;
};

int peer_find_segment(const syncbn_group *group);
struct peer *peer_create(syncbn_group *group, const char *real_segment, bool in_words);
void peer_record(struct peer *peer);
void peer_repeat(struct peer *peer, int lag);

/* For the real rank. Returns its descriptor. */
int peer_find_segment(const syncbn_group *group)
{
    return group->segment_file;
}

struct peer *peer_create(syncbn_group *group, const char *real_segment, bool in_words)
{
    struct peer *peer = allocate(1, sizeof *peer);
    struct sbn_error error;
    peer->group = group;
    peer->imitation = imitation_begin(group);
    peer->in_words = in_words;
    EXPECT(!sbn_segment_map(open(real_segment, O_RDWR | O_CLOEXEC), &peer->real, &error));
    return peer;
}

/* The peer counts as empty meanwhile, so that the real rank can check its results. */
void peer_record(struct peer *peer)
{
    struct sbn_segment *own = peer->group->segment;
    for (peer->count = 0;; peer->count++) {
        const uint64_t sequence = own->rank.posted + 1;
        const struct sbn_header layer = imitation_watch(peer->real, sequence);
        if (layer.operation == SBN_OP_SIT_OUT)
            return;
        EXPECT(peer->count < MOST_EXCHANGES);
        peer->layers[peer->count] = layer;
        sbn_request_slot(own, sequence)->header = (struct sbn_header){.operation = SBN_OP_SIT_OUT};
        sbn_post(own, sequence, peer->group->doorbell);
        EXPECT(sbn_await_reply(own, sequence, SBN_NEVER));
    }
}

/* It posts `lag` microseconds after the real rank, or as early as it can if that is negative. */
void peer_repeat(struct peer *peer, int lag)
{
    struct imitation *self = &peer->imitation;
    const int peers = syncbn_size(peer->group) - 1;
    for (int index = 0;; index = (index + 1) % peer->count) {
        imitation_write(self, &peer->layers[index], peer->in_words, 0);
        imitation_flush(self);
        if (lag >= 0) {
            imitation_watch(peer->real, self->sequence);
            for (uint64_t due = sbn_now() + lag * SBN_MICROSECOND; sbn_now() < due;)
                continue;
        }
        imitation_post(self);
        imitation_await(self);
        if (self->segment->reply.header.count == peers * self->header.count)
            return;
    }
}
