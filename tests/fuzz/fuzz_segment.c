/* Two segments that ranks have scribbled over, as the daemon, the worker and the judge meet them.
 */
#include "daemon/coordinator/round.h"
#include "daemon/syncbnd/enrolment.h"
#include "daemon/worker/exchange.h"
#include "proto/segment_file.h"
#include "tests/fuzz/fuzz.h"

enum { RANKS = 2, DIRECTORY_BYTES = 96 };

static int files[RANKS];
static struct board board = {.assignment = {.nodes = 1, .ranks = RANKS}};
static struct hub opened;

static void scribble(struct sbn_segment *segment, const uint8_t **data, size_t *size)
{
    take(data, size, &segment->rank,
         offsetof(struct sbn_segment, rank.gpu_timed_out) + 4 - offsetof(struct sbn_segment, rank));
    take(data, size, &segment->worker.replied, sizeof segment->worker.replied);
    for (int slot = 0; slot < 2; slot++)
        take(data, size, &segment->requests[slot].header, offsetof(struct sbn_header, layer) + 8);
}

static void read_as_the_daemon(const uint8_t **data, size_t *size)
{
    struct sbn_segment *segment = opened.segments[0];
    struct sbn_identity identity;
    struct sbn_membership membership;
    struct directory directory;
    struct sbn_error error;
    uint8_t ranks;
    take(data, size, &ranks, 1);
    segment->membership.enrolled = ranks < 200;
    take(data, size, &segment->membership.directory_size, sizeof(uint32_t));
    take(data, size, segment->directory, DIRECTORY_BYTES);
    HOLDS(!enrolment_read(files[0], &identity, &membership, &error));
    if (!enrolment_read_directory(files[0], &membership, 1 + ranks, &directory))
        return;
    for (uint32_t rank = 0; rank < directory.size; rank++)
        HOLDS(strlen(directory.names[directory.node_of_rank[rank]].host) < HOST_NAME_SIZE);
    directory_free(&directory);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct sbn_error none;
    static alignas(64) char room[PARTIAL_ROOM];
    static struct hub hub;
    struct sbn_error error;
    if (!opened.size) {
        struct sbn_segment *unused;
        for (int rank = 0; rank < RANKS; rank++)
            HOLDS(!sbn_segment_create(&files[rank], &unused, &error));
        HOLDS(!hub_open(&opened, &board, files, &error));
    }
    hub = opened;
    for (int rank = 0; rank < RANKS; rank++)
        scribble(hub.segments[rank], &data, &size);
    read_as_the_daemon(&data, &size);

    hub_resume(&hub, hub.segments[0]->worker.replied + 1, size % 2);
    struct exchange exchange = {&hub, .total = (void *)room};
    struct step_result result;
    for (int step = 0; step < 3; step++)
        HOLDS(!exchange_step(&exchange, false, 1, &result, &error));

    /* What the worker will not serve, the judge must not find in order. */
    struct entrant who[RANKS] = {{1, "a", 9, &none, &none}, {2, "b", 9, &none, &none}};
    struct round round = {hub.sequence, RANKS, who, hub.ranks};
    enum verdict verdict = round_judge(&round, 2, &error).verdict;
    HOLDS(exchange.stage != STAGE_UNFIT || verdict == VERDICT_FAIL);
    return 0;
}
