/* A thread's imitation of a GPU's side of an exchange, fenced or in words. It posts without
 * ringing, and polls without yielding. Its requests have two values a channel, with a variance
 * of 1. */
#pragma once

#include "client/group.h"

struct imitation {
    struct sbn_segment *segment;
    uint64_t sequence;
    uint32_t slot; /* of its latest request in words */
    bool in_words;
    struct sbn_header header;
    uint64_t first_word;
};

/* Makes the worker take the rank for one whose GPU replays a graph. The whole group must then make
 * an exchange on the host, which wakes the worker. */
struct imitation imitation_begin(syncbn_group *group);

struct sbn_header imitation_layer(enum sbn_operation operation, int channels, const char *name);

/* Writes all of the next request but the one store that completes it. The result of a group of such
 * ranks is `level`: as the mean, or as both sums over the count. Words are those of fp16. */
void imitation_write(struct imitation *self, const struct sbn_header *layer, bool in_words,
                     double level);

/* Takes that request out of the caches, where a GPU would not have put it. */
void imitation_flush(const struct imitation *self);

void imitation_post(struct imitation *self);
void imitation_await(const struct imitation *self);

/* Checks only the reply's ends, since a GPU would not take it into another core's cache. */
void imitation_read(const struct imitation *self, double level);

/* Waits until another rank's payload for that exchange begins to arrive, and returns its header. */
struct sbn_header imitation_watch(const struct sbn_segment *other, uint64_t sequence);
