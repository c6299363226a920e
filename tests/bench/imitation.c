#include "tests/bench/imitation.h"

#include "proto/util/clock.h"
#include "tests/support/expect.h"
#include "tests/support/words.h"

#include <sched.h>

enum { COUNT = 2 };

/* A wait this long means that there are too few cores, as beside the simulator. */
#define YIELD_AFTER SBN_MILLISECOND

#define SPIN_UNTIL(condition, segment)                                                             \
    for (uint64_t began = sbn_now(); !(condition);) {                                              \
        EXPECT(!sbn_load_seq_cst(&(segment)->rank.abandoned));                                     \
        if (sbn_now() - began > YIELD_AFTER)                                                       \
            sched_yield();                                                                         \
    }

struct imitation imitation_begin(syncbn_group *group)
{
    sbn_store_release(&group->segment->rank.gpu, 1 + syncbn_rank(group));
    sbn_store_release(&group->segment->rank.captured, 1);
    return (struct imitation){.segment = group->segment};
}

struct sbn_header imitation_layer(enum sbn_operation operation, int channels, const char *name)
{
    struct sbn_header layer = {.operation = operation,
                               .channels = channels,
                               .layer_length = (uint32_t)strlen(name),
                               .eps = operation == SBN_OP_MOMENTS ? 1e-5 : 0};
    memcpy(layer.layer, name, layer.layer_length);
    return layer;
}

static uint64_t *request_words(const struct imitation *self)
{
    return self->segment->words.slots[self->slot].request;
}

void imitation_write(struct imitation *self, const struct sbn_header *layer, bool in_words,
                     double level)
{
    const bool is_forward = layer->operation == SBN_OP_MOMENTS;
    self->sequence = self->segment->rank.posted + 1;
    self->in_words = in_words;
    self->header = *layer;
    self->header.count = COUNT;
    self->header.arrays = is_forward ? 3 : 2;
    if (in_words) {
        self->slot = (self->slot + 1) % SBN_WORD_SLOTS;
        self->first_word = is_forward ? sbn_encode_moments((struct sbn_moments){level, COUNT},
                                                           1.0 / COUNT, SBN_ENCODE_FLOAT16)
                                      : sbn_encode_sums(COUNT * level, COUNT * level);
        for (uint32_t c = 1; c < layer->channels; c++)
            request_words(self)[c] = self->first_word;
        return;
    }
    struct sbn_slot *slot = sbn_request_slot(self->segment, self->sequence);
    slot->sequence = self->sequence;
    slot->header = self->header;
    const double values[2][SBN_MAX_ARRAYS] = {{COUNT * level, COUNT * level}, {0, COUNT, level}};
    for (int array = 0; array < self->header.arrays; array++)
        for (uint32_t c = 0; c < layer->channels; c++)
            sbn_array(slot, layer->channels, array)[c] = values[is_forward][array];
}

static void flush(const void *memory, size_t bytes)
{
    for (const char *line = memory; line < (const char *)memory + bytes; line += 64) {
#if defined(__x86_64__)
        __builtin_ia32_clflush(line);
#elif defined(__aarch64__)
        __asm__ volatile("dc civac, %0" : : "r"(line) : "memory");
#endif
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void imitation_flush(const struct imitation *self)
{
    const struct sbn_header *header = &self->header;
    if (self->in_words)
        flush(request_words(self), header->channels * sizeof(uint64_t));
    else
        flush(
            sbn_request_slot(self->segment, self->sequence),
            offsetof(struct sbn_slot, payload[sbn_array_offset(header->channels, header->arrays)]));
}

/* A GPU's header comes before its payload. This one does not, and so lets the worker do nothing
 * sooner than it could for a fenced request. */
void imitation_post(struct imitation *self)
{
    if (self->in_words) {
        sbn_store_release(request_words(self), self->first_word);
        post_header_words(self->segment, self->sequence, &self->header,
                          (struct sbn_word_form){self->slot, SBN_ENCODE_FLOAT16});
    } else {
        sbn_store_release(&self->segment->rank.posted, self->sequence);
    }
}

void imitation_await(const struct imitation *self)
{
    SPIN_UNTIL(sbn_load_seq_cst(&self->segment->worker.replied) == self->sequence, self->segment)
}

void imitation_read(const struct imitation *self, double level)
{
    struct sbn_slot *reply = &self->segment->reply;
    const uint64_t *words = self->segment->words.slots[self->slot].reply;
    const uint32_t channels = self->header.channels, last = channels - 1;
    const bool is_forward = self->header.operation == SBN_OP_MOMENTS;
    const double divisor = is_forward ? 1 : (double)reply->header.count;
    const double first = self->in_words ? sbn_decode_double(words[0]) : reply->payload[0] / divisor;
    const double second =
        self->in_words
            ? sbn_decode_double(words[2 * last + 1])
            : sbn_array(reply, channels, is_forward ? SBN_VARIANCE : SBN_DOT)[last] / divisor;
    EXPECT(is_near(first, level, 1e-9) && is_near(second, is_forward ? 1 : level, 2e-6));
}

struct sbn_header imitation_watch(const struct sbn_segment *other, uint64_t sequence)
{
    const struct sbn_slot *slot = &other->requests[sequence & 1];
    SPIN_UNTIL(sbn_load_seq_cst(&other->rank.posted) >= sequence, other)
    if (sbn_load_seq_cst(&slot->sequence) == sequence)
        return slot->header;
    struct sbn_header header;
    struct sbn_word_form form;
    SPIN_UNTIL(sbn_words_read_header(other, sequence, &header, &form), other)
    SPIN_UNTIL(sbn_load_seq_cst(other->words.slots[form.slot].request), other)
    return header;
}
