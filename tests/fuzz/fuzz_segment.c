/* Two segments that ranks have scribbled over, as the daemon, the worker and the coordinator meet
 * them.
 */
#include "daemon/coordinator/diagnose.h"
#include "daemon/node/recovery_record.h"
#include "daemon/worker/exchange.h"
#include "proto/segment_file.h"
#include "tests/fuzz/fuzz.h"

enum { RANKS = 2, WORDS = 8, TOPOLOGY_BYTES = 96 };

static int files[RANKS];
static struct worker_control control = {.config = {.nodes = 1, .ranks = RANKS}};
static struct local_ranks opened;

/* Words come from one byte each, so that missing ones and the exchange's number are easy to hit. */
static void scribble_words(struct sbn_segment *segment, const uint8_t **data, size_t *size)
{
    static const uint64_t likely[] = {0, 1, UINT64_MAX, ~(UINT64_C(0x7ff) << 52)};
    struct {
        uint8_t form[2], late_header_word, payload[WORDS], uses[SBN_WORD_SLOTS];
    } input;
    take(data, size, &input, sizeof input);
    const uint64_t sequence = segment->rank.posted;
    const struct sbn_header *header = &sbn_request_slot(segment, sequence)->header;
    const struct sbn_word_form form = {input.form[0], input.form[1]};
    for (uint32_t i = 0; i <= sizeof *header / 4; i++)
        segment->words.headers[sequence & 1][i] = sbn_header_word(
            header, header->count, form, i + 1 == input.late_header_word ? 0 : sequence, i);
    for (int slot = 0; slot < SBN_WORD_SLOTS; slot++) {
        const uint32_t words = input.uses[slot] == UINT8_MAX ? UINT32_MAX : input.uses[slot];
        segment->worker.uses[slot] = (struct sbn_slot_use){input.uses[slot] % 4, words, words};
        for (int i = 0; i < WORDS; i++)
            segment->words.slots[slot].request[i] = likely[input.payload[i] % 4]
                                                    << input.payload[i] / 4;
    }
}

static void scribble(struct sbn_segment *segment, const uint8_t **data, size_t *size)
{
    take(data, size, &segment->rank,
         offsetof(struct sbn_segment, rank.captured) + 4 - offsetof(struct sbn_segment, rank));
    take(data, size, &segment->worker.replied, sizeof segment->worker.replied);
    for (int slot = 0; slot < 2; slot++)
        take(data, size, &segment->requests[slot], offsetof(struct sbn_slot, header.layer) + 8);
    scribble_words(segment, data, size);
}

static void read_as_the_daemon(const uint8_t **data, size_t *size)
{
    struct sbn_segment *segment = opened.segments[0];
    struct sbn_identity identity;
    struct sbn_recovery_record recovery;
    struct topology topology;
    struct sbn_error error;
    uint8_t ranks;
    take(data, size, &ranks, 1);
    segment->recovery.is_valid = ranks < 200;
    take(data, size, &segment->recovery.topology_size, sizeof(uint32_t));
    take(data, size, segment->topology, TOPOLOGY_BYTES);
    HOLDS(!recovery_record_read(files[0], &identity, &recovery, &error));
    if (!recovery_record_read_topology(files[0], &recovery, 1 + ranks, &topology))
        return;
    for (uint32_t rank = 0; rank < topology.size; rank++)
        HOLDS(strlen(topology.names[topology.node_of_rank[rank]].host) < HOST_NAME_SIZE);
    topology_free(&topology);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct sbn_error none;
    static alignas(64) char room[PARTIAL_ROOM];
    static struct local_ranks local;
    struct sbn_error error;
    if (!opened.size) {
        struct sbn_segment *unused;
        for (int rank = 0; rank < RANKS; rank++)
            HOLDS(!sbn_segment_create(&files[rank], &unused, &error));
        HOLDS(!local_ranks_open(&opened, &control, files, &error));
    }
    local = opened;
    for (int rank = 0; rank < RANKS; rank++)
        scribble(local.segments[rank], &data, &size);
    read_as_the_daemon(&data, &size);

    local_ranks_resume(&local, local.segments[0]->worker.replied + 1, size % 2);
    struct exchange exchange = {&local, .total = (void *)room};
    struct step_result result;
    for (int step = 0; step < 3; step++)
        HOLDS(!exchange_step(&exchange, false, 1, &result, &error));

    /* What the worker will not serve, the coordinator must not find in order. */
    struct rank_identity who[RANKS] = {{1, "a", &none, &none}, {2, "b", &none, &none}};
    struct exchange_state state = {local.sequence, RANKS, who, local.ranks, 0};
    enum outcome outcome = diagnose(&state, 2, &error).outcome;
    HOLDS(exchange.stage != STAGE_INVALID || outcome == OUTCOME_FAIL);
    /* Nor may it take a request that is half written for a message that the network has lost. */
    HOLDS(local.incomplete == 0 || outcome != OUTCOME_MERGE);
    return 0;
}
