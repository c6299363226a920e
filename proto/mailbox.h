/* Posting a request to a segment and replying to it, for both sides. kernels/cuda/fenced.cuh is
 * the rank's side on a GPU.
 *
 * Each side polls for a while and then sleeps: the rank on a futex, the worker on a doorbell. A
 * sleeper announces itself and then looks once more; a writer announces its news and then looks for
 * a sleeper. So no wake-up is lost, and none is paid for while both are awake. */
#pragma once

#include "proto/polling.h"
#include "proto/segment.h"

#include <stdbool.h>

/* The rank's side. `doorbell` is the worker's eventfd. */

/* Tells the worker this thread's CPU, and whether it waits there from now on. Before a post, whose
 * ring may lose it that CPU. */
void sbn_leave_hints(struct sbn_segment *segment, bool waits);

/* Publishes the request in the slot of `sequence`. */
void sbn_post(struct sbn_segment *segment, uint64_t sequence, int doorbell);

/* Before the wait. A worker that has left its core to this thread's work may have it back. */
void sbn_end_work(struct sbn_segment *segment, uint64_t sequence, int doorbell);

/* Tells the worker that a GPU, which cannot ring, is going to post. */
void sbn_expect_post(struct sbn_segment *segment, uint64_t sequence, int doorbell);
void sbn_expect_replays(struct sbn_segment *segment, int doorbell);

/* Counts a collective call that will never be posted. No exchange may be in flight. */
void sbn_reject(struct sbn_segment *segment, const struct sbn_error *why, int doorbell);

/* Ends this rank's waits for good. Once, from any thread. */
void sbn_abandon(struct sbn_segment *segment, const struct sbn_error *why, int doorbell);

/* Whether the rank has given the group up. */
bool sbn_is_broken(const struct sbn_segment *segment);

/* Polls for some milliseconds at most. Returns whether the reply is there. */
bool sbn_poll_for_reply(struct sbn_segment *segment, uint64_t sequence,
                        struct sbn_rank_polling *polling);

/* Sleeps. Returns true when the reply is there, and false when the group is broken or the deadline
 * has passed. A reply that was published before a failure counts. */
bool sbn_await_reply(struct sbn_segment *segment, uint64_t sequence, uint64_t deadline);

/* The worker's side. */

/* Publishes what is in the reply slot. The worker must then wake the rank. */
void sbn_publish_reply(struct sbn_segment *segment, uint64_t sequence);

/* Costs nothing unless the rank sleeps. */
void sbn_wake_rank(struct sbn_segment *segment);

/* After announcing sleep, the worker must look at the segment once more. */
void sbn_announce_worker_sleep(struct sbn_segment *segment, bool sleeps);

/* Whether a post may come with no ring of the doorbell. */
bool sbn_may_post_silently(const struct sbn_segment *segment, uint64_t served);
