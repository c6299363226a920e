/* Calls in one launch, whose blocks wait for the reply, beside kernels that need the GPU too. Those
 * stand for NCCL's. The tensors are in pinned memory, since a copy would wait for the whole device.
 */
#include "proto/util/atomic.h"
#include "proto/util/clock.h"
#include "tests/cuda/hold.h"
#include "tests/cuda/pinned_layer.h"
#include "tests/support/process.h"
#include "tests/support/trial.h"
#include "tests/support/unit.h"

enum { ARENA_BYTES = 64 << 20, MOST_MULTIPROCESSORS = 1024 };

static struct {
    syncbn_group *group;
    int multiprocessors;
    cudaStream_t other_stream;
    char *arena;
    size_t used;
    struct flags {
        uint64_t release, started[MOST_MULTIPROCESSORS];
    } * flags;
    void (*while_it_waits)(void); /* once, after the next call has been enqueued */
    struct job *job;
} own;

static void *copy_in(const void *host, size_t size)
{
    char *memory = own.arena + own.used;
    own.used += (size + 255) / 256 * 256;
    EXPECT(own.used <= ARENA_BYTES);
    return memcpy(memory, host, size);
}

static void copy_out(void *host, const void *memory, size_t size)
{
    if (own.while_it_waits)
        own.while_it_waits();
    own.while_it_waits = NULL;
    EXPECT_OK(syncbn_check(own.group));
    memcpy(host, memory, size);
}

static void release(void *memory, size_t size) {}

static const struct device pinned_device = {SYNCBN_CUDA, copy_in, copy_out, release};

/* Returns once that many multiprocessors are taken at the same time. */
static void occupy(int multiprocessors)
{
    *own.flags = (struct flags){0};
    EXPECT_CUDA(hold_multiprocessors(multiprocessors, own.flags->started, &own.flags->release,
                                     own.other_stream));
    for (int block = 0; block < multiprocessors; block++)
        EVENTUALLY(sbn_load_seq_cst(&own.flags->started[block]));
}

static void vacate(void)
{
    sbn_store_release(&own.flags->release, 1);
    EXPECT_CUDA(cudaStreamSynchronize(own.other_stream));
}

static void check(const struct device *device, struct trial trial)
{
    own.used = 0;
    trial_check(own.group, device, &trial);
}

/* Ranks for which there is no GPU are on the host. */
static const struct device *set_up(const struct rank *self, int gpus)
{
    own.group = self->group;
    own.job = self->job;
    const struct device *device = self->rank < gpus ? &pinned_device : &host_device;
    if (self->rank < gpus) {
        EXPECT_CUDA(cudaSetDevice(self->rank));
        EXPECT_CUDA(cudaDeviceGetAttribute(&own.multiprocessors, cudaDevAttrMultiProcessorCount,
                                           self->rank));
        EXPECT_CUDA(cudaMallocHost((void **)&own.arena, ARENA_BYTES));
        EXPECT_CUDA(cudaMallocHost((void **)&own.flags, sizeof *own.flags));
        own.other_stream = create_stream();
        /* Loading the kernel later would wait for the whole device. */
        occupy(1);
        vacate();
    }
    /* The first exchange waits on the host. */
    check(device, (struct trial){.channels = 1, .images = {2, 2}});
    return device;
}

/* Each rank has another layout and batch, so no tile of one has the channels of a tile of the
 * other. Some tiles are split, and some share a line of the reply. */
static void run_layers_tiled_differently(const struct rank *self, const struct device *device)
{
    static const int channels[] = {5, 40, 3, 132, 12}, planes[] = {520, 136, 2400, 24, 1000};
    for (int i = 0; i < 20; i++)
        check(device, (struct trial){.seed = i,
                                     .dtype = SYNCBN_FLOAT32 + i % 4,
                                     .layout = (i / 4 + self->rank) % 2,
                                     .channels = channels[i % 5],
                                     .dims = 3,
                                     .images = {4, 1 + i % 3},
                                     .spatial = {planes[i % 5]},
                                     .residual = i % 3,
                                     .activation = i % 3 ? SYNCBN_RELU : SYNCBN_SILU,
                                     .no_y = i % 5 == 2 && i > 5,
                                     .no_grad_x = i % 5 == 2 && i > 5,
                                     .coefficients = i > 5});
}

JOB_TEST(ranks_may_tile_differently, 2)
{
    run_layers_tiled_differently(self, set_up(self, count_gpus()));
}

JOB_TEST(one_free_multiprocessor_is_enough, 2)
{
    const struct device *device = set_up(self, count_gpus());
    if (device == &pinned_device)
        occupy(own.multiprocessors - 1);
    run_layers_tiled_differently(self, device);
    if (device == &pinned_device)
        vacate();
}

static void run_a_collective(void)
{
    EVENTUALLY(json_at(daemon_group(), "waiting/layer"));
    occupy(own.multiprocessors / 2);
    vacate();
    job_reach(own.job, READY);
}

/* As when the peer's host waits for its whole device, which has the same collective. */
JOB_TEST(waiting_blocks_make_room_for_a_collective_that_a_peer_waits_for, 2)
{
    const struct device *device = set_up(self, 1);
    if (self->rank == 0)
        self->job->numbers[0] = 2 * own.multiprocessors - 1;
    own.while_it_waits = run_a_collective;
    if (self->rank == 1)
        job_await(self->job, READY, 1);
    /* A block for each channel, and so every place on the GPU. */
    check(device, (struct trial){.dtype = SYNCBN_FLOAT16,
                                 .channels = (int)self->job->numbers[0],
                                 .dims = 3,
                                 .images = {1, 1},
                                 .spatial = {2048}});
}

int main(void)
{
    setenv("SYNCBN_CUDA_EXCHANGE", "words", 1);
    setenv("CUDA_SIM_CACHE_BYTES", "50000000", 1);
    setenv("CUDA_SIM_MULTIPROCESSORS", "8", 1);
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(ranks_may_tile_differently),
        DAEMON_TEST(one_free_multiprocessor_is_enough),
        DAEMON_TEST(waiting_blocks_make_room_for_a_collective_that_a_peer_waits_for),
    };
    return count_gpus() > 0 ? cmocka_run_group_tests(tests, NULL, NULL) : EXIT_FAILURE;
}
