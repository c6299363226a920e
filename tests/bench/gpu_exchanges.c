/* What an exchange adds to a layer on a GPU, in words and fenced, and the bare trip that is its
 * floor. Each is a graph of many, with pauses between them as a step has. While it runs, this
 * thread plays seven other GPUs, or the other end of the bare trip. */
#include "proto/util/atomic.h"
#include "tests/bench/bench.h"
#include "tests/bench/cores.h"
#include "tests/bench/gpu.h"
#include "tests/bench/gpu_trip.h"
#include "tests/bench/imitated_ranks.h"
#include "tests/cuda/gpu.h"
#include "tests/cuda/hold.h"
#include "tests/support/process.h"

#include <sched.h>

enum { PEERS = MOST_IMITATED - 1, EARLY = -1 };

/* The GPU is the last rank. So unless it posts last, it is answered last. */
static const struct {
    const char *name;
    int lag; /* in microseconds after the GPU's post, which are not counted */
} cases[] = {{"peers early", EARLY}, {"together, last", 0}, {"20 us of skew", 20}};

static const struct {
    int channels;
    double target; /* in microseconds */
} widths[] = {{64, 0}, {256, 5}, {2048, 12}};

static int rounds = 7, trips = 200, channels;
static struct imitated_ranks groups[EXCHANGES];
static cudaStream_t stream;
static struct trip_mailbox *mailbox; /* pinned */
static struct {
    uint16_t x[2 * TRIP_MOST_CHANNELS];
    double saved[2 * TRIP_MOST_CHANNELS];
    float running[2][TRIP_MOST_CHANNELS];
    uint64_t never;
} * on_gpu;

struct graph {
    cudaGraphExec_t exec;
    void (*serve)(const struct graph *graph, int trip); /* may be NULL */
    int exchange, lag;
};

static void begin_capture(void)
{
    EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
}

/* It is long enough for this thread to write and flush the peers' requests. It polls device memory,
 * so that its length does not vary with the bus. */
static void pause_the_gpu(void)
{
    EXPECT_CUDA(hold_stream(&on_gpu->never, (50 + channels / 2) * SBN_MICROSECOND, stream));
}

static cudaGraphExec_t end_capture(void)
{
    cudaGraph_t graph = NULL;
    cudaGraphExec_t exec = NULL;
    EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
    EXPECT_CUDA(cudaGraphInstantiateWithFlags(&exec, graph, 0));
    EXPECT_CUDA(cudaGraphDestroy(graph));
    return exec;
}

/* Without a group it is in eval, which is one launch and no exchange. */
static cudaGraphExec_t capture_layers(syncbn_group *group)
{
    syncbn_layer layer = syncbn_layer_init("trip", channels);
    layer.training = group != NULL;
    layer.running_mean = on_gpu->running[0];
    layer.running_var = on_gpu->running[1];
    const syncbn_batch batch = {.dtype = SYNCBN_FLOAT16,
                                .dims = 2,
                                .sizes = {2, channels},
                                .device = SYNCBN_CUDA,
                                .stream = stream};
    const syncbn_forward_args args = {
        .x.data = on_gpu->x, .y.data = on_gpu->x, .saved = on_gpu->saved};
    begin_capture();
    for (int trip = 0; trip < trips; trip++) {
        pause_the_gpu();
        EXPECT_OK(syncbn_forward(group, &layer, &batch, &args));
    }
    return end_capture();
}

static void play_the_peers(const struct graph *graph, int trip)
{
    struct imitated_ranks *all = &groups[graph->exchange];
    const struct sbn_header layer = imitation_layer(SBN_OP_MOMENTS, channels, "trip");
    imitated_ranks_write(all, &layer, graph->exchange == WORDS, 0);
    if (graph->lag != EARLY) {
        imitation_watch(all->ranks[PEERS].group->segment, all->imitations[0].sequence);
        spin_until(sbn_now() + graph->lag * SBN_MICROSECOND);
    }
    for (int rank = 0; rank < PEERS; rank++)
        imitation_post(&all->imitations[rank]);
    imitated_ranks_await(all);
}

static cudaGraphExec_t capture_bare_trips(struct trip_mailbox *through, int blocks)
{
    begin_capture();
    for (int trip = 0; trip < trips; trip++) {
        pause_the_gpu();
        EXPECT_CUDA(bare_trip((struct trip){through, 1 + trip, channels, blocks}, stream));
    }
    return end_capture();
}

static void echo(const struct graph *graph, int trip)
{
    for (int c = 0; c < channels; c++)
        while (sbn_load_seq_cst(&mailbox->request[c]) != 1U + trip)
            if (is_brief)
                sched_yield();
    for (int word = 0; word < 2 * channels; word++)
        mailbox->reply[word] = 1 + trip;
}

static double microseconds_a_trip(const struct graph *graph)
{
    double started = 0;
    /* The first replay wakes the worker. */
    for (int replay = 0; replay < 2; replay++) {
        memset(mailbox, 0, sizeof *mailbox);
        started = now_seconds();
        EXPECT_CUDA(cudaGraphLaunch(graph->exec, stream));
        for (int trip = 0; graph->serve && trip < trips; trip++)
            graph->serve(graph, trip);
        EXPECT_CUDA(cudaStreamSynchronize(stream));
    }
    return (now_seconds() - started) * 1e6 / trips - (graph->lag > 0 ? graph->lag : 0);
}

/* Returns the number of blocks that is fastest. Below 8 channels a block, they share lines. */
static int time_bare_trips(const struct graph *empty)
{
    int best = 1;
    double best_time = INFINITY;
    for (int blocks = 1; blocks <= (is_brief ? 4 : 64); blocks *= 4) {
        const struct graph bare = {capture_bare_trips(mailbox, blocks), echo, 0, 0};
        struct comparison *times = comparison_create();
        for (int round = 0; round < rounds; round++) {
            const double without = microseconds_a_trip(empty);
            comparison_add(times, microseconds_a_trip(&bare) - without, 1);
        }
        const double time = quantile(times->ours.rounds, rounds, 0.5);
        best = time < best_time ? blocks : best;
        best_time = fmin(time, best_time);
        comparison_finish(times, &(struct row){"A bare round trip with no fence",
                                               TEXT("%d channels, %d blocks", channels, blocks),
                                               "a microsecond", 0});
        EXPECT_CUDA(cudaGraphExecDestroy(bare.exec));
    }
    return best;
}

enum baseline { OF_FENCED, OF_THE_FLOOR, OF_ONE, BASELINES };

/* `others` are the layers in eval, the fastest bare trip, and an empty kernel. */
static void add_round(struct graph layers[EXCHANGES], const struct graph others[3], int lag,
                      struct comparison *rows[BASELINES])
{
    double each[EXCHANGES];
    const double without = microseconds_a_trip(&others[0]);
    const double floor = microseconds_a_trip(&others[1]) - microseconds_a_trip(&others[2]);
    for (int exchange = 0; exchange < EXCHANGES; exchange++) {
        layers[exchange].lag = lag;
        each[exchange] = microseconds_a_trip(&layers[exchange]) - without;
    }
    comparison_add(rows[OF_FENCED], each[WORDS], each[FENCED]);
    comparison_add(rows[OF_THE_FLOOR], each[WORDS], floor);
    comparison_add(rows[OF_ONE], each[WORDS], 1);
}

static void time_cases(struct graph layers[EXCHANGES], const struct graph others[3], double target)
{
    const char *const names[] = {"the fenced exchange", "the fastest bare trip", "a microsecond"};
    const double targets[] = {1, 0, target};
    struct comparison *rows[COUNT_OF(cases)][BASELINES];
    for (int which = 0; which < COUNT_OF(cases); which++) {
        for (int baseline = 0; baseline < BASELINES; baseline++)
            rows[which][baseline] = comparison_create();
        for (int round = 0; round < rounds; round++)
            add_round(layers, others, cases[which].lag, rows[which]);
    }
    for (int baseline = 0; baseline < BASELINES; baseline++)
        for (int which = 0; which < COUNT_OF(cases); which++)
            comparison_finish(rows[which][baseline],
                              &(struct row){"What an exchange in words adds to a layer",
                                            TEXT("%d channels, %s", channels, cases[which].name),
                                            names[baseline], targets[baseline]});
}

static void time_width(double target)
{
    const struct graph empty = {.exec = capture_bare_trips(NULL, 1)};
    const int blocks = time_bare_trips(&empty);
    const struct graph others[] = {
        {.exec = capture_layers(NULL)}, {capture_bare_trips(mailbox, blocks), echo, 0, 0}, empty};
    struct graph layers[EXCHANGES];
    for (int exchange = 0; exchange < EXCHANGES; exchange++)
        layers[exchange] = (struct graph){capture_layers(groups[exchange].ranks[PEERS].group),
                                          play_the_peers, exchange, 0};
    time_cases(layers, others, target);
    for (int exchange = 0; exchange < EXCHANGES; exchange++) {
        EXPECT_OK(syncbn_check(groups[exchange].ranks[PEERS].group));
        EXPECT_CUDA(cudaGraphExecDestroy(layers[exchange].exec));
    }
    for (int i = 0; i < COUNT_OF(others); i++)
        EXPECT_CUDA(cudaGraphExecDestroy(others[i].exec));

    /* The GPU's own values are 0, and the peers' have a mean of 0 and a variance of 1. */
    double saved[2 * TRIP_MOST_CHANNELS];
    cuda_device.copy_out(saved, on_gpu->saved, sizeof saved);
    EXPECT_NEAR(saved[2 * channels - 1], 1 / sqrt(PEERS / (PEERS + 1.0) + 1e-5), 4e-6);
}

void time_exchanges(struct rank *self)
{
    if (is_brief)
        rounds = trips = 1;
    stream = create_stream();
    EXPECT_CUDA(cudaMallocHost((void **)&mailbox, sizeof *mailbox));
    EXPECT_CUDA(cudaMalloc((void **)&on_gpu, sizeof *on_gpu));
    EXPECT_CUDA(cudaMemsetAsync(on_gpu, 0, sizeof *on_gpu, stream));
    for (int exchange = 0; exchange < EXCHANGES; exchange++) {
        choose_exchange(exchange);
        imitated_ranks_join(&groups[exchange], job_create(MOST_IMITATED, NULL), PEERS);
        EXPECT_OK(syncbn_prepare_cuda(groups[exchange].ranks[PEERS].group));
    }
    for (int width = 0; width < (is_brief ? 1 : COUNT_OF(widths)); width++) {
        channels = widths[width].channels;
        time_width(widths[width].target);
    }
    for (int exchange = 0; exchange < EXCHANGES; exchange++)
        imitated_ranks_leave(&groups[exchange]);
}
