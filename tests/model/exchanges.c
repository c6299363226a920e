/* A rank's part in its exchanges: as the host does it, or as a GPU does it in words. A GPU's stores
 * land one at a time and in any order, and it takes each word of a reply as soon as that is there.
 */
#include "proto/words.h"
#include "tests/model/world.h"
#include "tests/support/expect.h"

/* They differ, so that a slot's old words outlast a narrow exchange. */
static uint32_t channels_of(uint64_t sequence)
{
    return 1 + (uint32_t)sequence * 7 % WORLD_CHANNELS;
}

/* That of rank 0, and so of the group. Dividing by it is exact. */
static uint64_t count_of(uint64_t sequence)
{
    return UINT64_C(1) << sequence % 4;
}

/* Each job, rank and exchange has bits of its own, so a total shows what went into it. */
static double value_of(const struct world_rank *rank, int number, uint32_t index)
{
    uint64_t place = rank->begun * 2 * WORLD_CHANNELS + index;
    return (double)((place << 2 * WORLD_RANKS | 1) << (rank->job * WORLD_RANKS + number));
}

static void check_total(const struct world_rank *rank, uint32_t index, double total)
{
    double expected = 0;
    for (int number = 0; number < rank->size; number++)
        expected += value_of(rank, number, index);
    EXPECT(total == expected || !world.checks_replies);
}

static void store(struct world_gpu *gpu, uint64_t *word, uint64_t value)
{
    gpu->stores[gpu->in_flight++] = (struct world_store){word, value};
}

static void begin_in_words(struct world_rank *rank, const struct sbn_header *header)
{
    struct sbn_segment *segment = rank->segment;
    struct world_gpu *gpu = &rank->gpu;
    gpu->slot = (gpu->slot + 1) % SBN_WORD_SLOTS;
    const struct sbn_word_form form = {gpu->slot, SBN_ENCODE_DOUBLES};
    for (uint32_t i = 0; i < sbn_count_header_words(header); i++)
        store(gpu, &segment->words.headers[rank->begun & 1][i],
              sbn_header_word(header, header->count, form, rank->begun, i));
    store(gpu, &segment->rank.posted, rank->begun);
    /* The last word of a rank that hangs never comes. */
    uint32_t words = 2 * header->channels - (rank->begun > (uint64_t)rank->steps);
    for (uint32_t i = 0; i < words; i++)
        store(gpu, &segment->words.slots[gpu->slot].request[i],
              sbn_encode_double(value_of(rank, rank->rank, i)));
}

void exchanges_begin(struct world_rank *rank, bool in_words)
{
    const uint32_t channels = channels_of(++rank->begun);
    const struct sbn_header header = {.operation = SBN_OP_SUMS,
                                      .channels = channels,
                                      .arrays = 2,
                                      .count = rank->rank == 0 ? count_of(rank->begun) : 0,
                                      .layer_length = 5,
                                      .layer = {'b', 'n', '.', '.', (char)rank->begun}};
    rank->is_in_words = in_words;
    if (in_words) {
        begin_in_words(rank, &header);
        return;
    }
    struct sbn_slot *slot = sbn_request_slot(rank->segment, rank->begun);
    slot->header = header;
    for (uint32_t i = 0; i < 2 * channels; i++)
        sbn_array(slot, channels, i % 2)[i / 2] = value_of(rank, rank->rank, i);
    slot->sequence = rank->segment->rank.posted = rank->begun;
}

static void land_some_stores(struct world_gpu *gpu)
{
    for (int more = 1 + random_below(&world.random, 16); more > 0 && gpu->in_flight > 0; more--) {
        struct world_store *chosen = &gpu->stores[random_below(&world.random, gpu->in_flight)];
        *chosen->word = chosen->value;
        *chosen = gpu->stores[--gpu->in_flight];
    }
}

bool exchanges_go_on(struct world_rank *rank)
{
    struct sbn_segment *segment = rank->segment;
    const uint32_t channels = channels_of(rank->begun);
    const bool is_published = segment->worker.replied == rank->begun;
    if (!rank->is_in_words) {
        for (uint32_t i = 0; is_published && i < 2 * channels; i++)
            check_total(rank, i, sbn_array(&segment->reply, channels, i % 2)[i / 2]);
        return is_published;
    }
    EXPECT(!is_published || rank->gpu.in_flight == 0);
    land_some_stores(&rank->gpu);
    const struct sbn_word_slot *slot = &segment->words.slots[rank->gpu.slot];
    for (uint32_t i = 0; i < 2 * channels; i++)
        if (slot->reply[i] || is_published)
            check_total(rank, i, sbn_decode_double(slot->reply[i]) * (double)count_of(rank->begun));
    if (slot->count || is_published)
        EXPECT(sbn_decode_count(slot->count) == count_of(rank->begun) || !world.checks_replies);
    return is_published;
}
