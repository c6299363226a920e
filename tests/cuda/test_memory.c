/* What the library asks of the runtime: which memory it accepts, which contexts it makes, and what
 * it says of a driver or GPU that will not do. */
#include "proto/cuda_driver.h"
#include "tests/cuda/pinned_layer.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

enum array { X, RESIDUAL, Y, SAVED, WEIGHT, BIAS, MEAN, VARIANCE, BATCHES, FORWARD_ARRAYS };
enum { GRAD_Y = FORWARD_ARRAYS, GRAD_X, GRAD_RESIDUAL, GRAD_WEIGHT, GRAD_BIAS, ARRAYS };
enum { ARRAY_BYTES = 2 * CHANNELS * sizeof(double) };

static const char *const names[ARRAYS] = {"x",
                                          "residual",
                                          "y",
                                          "saved",
                                          "weight",
                                          "bias",
                                          "running_mean",
                                          "running_var",
                                          "num_batches_tracked",
                                          "grad_y",
                                          "grad_x",
                                          "grad_residual",
                                          "grad_weight",
                                          "grad_bias"};
static void *arrays[ARRAYS];

static void *on_device(void)
{
    return cuda_device.copy_in((char[ARRAY_BYTES]){0}, ARRAY_BYTES);
}

static void fill_arrays(void)
{
    for (int array = 0; array < ARRAYS; array++)
        arrays[array] = on_device();
}

static syncbn_status call(syncbn_group *group, bool backward, cudaStream_t stream)
{
    syncbn_layer layer = syncbn_layer_init("bn", CHANNELS);
    layer.relu = true;
    layer.weight = arrays[WEIGHT];
    layer.bias = arrays[BIAS];
    layer.running_mean = arrays[MEAN];
    layer.running_var = arrays[VARIANCE];
    layer.num_batches_tracked = arrays[BATCHES];
    syncbn_batch batch = {.dtype = SYNCBN_FLOAT64,
                          .dims = 2,
                          .sizes = {2, CHANNELS},
                          .device = SYNCBN_CUDA,
                          .stream = stream};
    if (!backward)
        return syncbn_forward(group, &layer, &batch,
                              &(syncbn_forward_args){.x.data = arrays[X],
                                                     .residual.data = arrays[RESIDUAL],
                                                     .y.data = arrays[Y],
                                                     .saved = arrays[SAVED]});
    return syncbn_backward(group, &layer, &batch,
                           &(syncbn_backward_args){.x.data = arrays[X],
                                                   .y.data = arrays[Y],
                                                   .grad_y.data = arrays[GRAD_Y],
                                                   .saved = arrays[SAVED],
                                                   .grad_x.data = arrays[GRAD_X],
                                                   .grad_residual.data = arrays[GRAD_RESIDUAL],
                                                   .grad_weight = arrays[GRAD_WEIGHT],
                                                   .grad_bias = arrays[GRAD_BIAS]});
}

/* Puts `memory` in each place in turn. `complaint` is NULL if it is to be accepted. */
static void try_in_every_place(syncbn_group *group, void *memory, const char *complaint)
{
    for (int array = 0; array < ARRAYS; array++) {
        void *own = arrays[array];
        arrays[array] = memory;
        syncbn_status status = call(group, array >= FORWARD_ARRAYS, NULL);
        if (complaint)
            EXPECT_ERROR(status, SYNCBN_ERR_ARGUMENT, TEXT("%s %s", names[array], complaint));
        else
            EXPECT_OK(status);
        arrays[array] = own;
    }
    EXPECT_OK(syncbn_check(group));
}

static void try_host_memory(struct rank *self)
{
    static double plain[2 * CHANNELS];
    int reaches_the_host = 0;
    void *pinned = NULL, *freed = NULL;
    if (self->job->argument)
        setenv("CUDA_SIM", "pageable", 1);
    fill_arrays();
    EXPECT_CUDA(cudaDeviceGetAttribute(&reaches_the_host, cudaDevAttrPageableMemoryAccess, 0));
    try_in_every_place(self->group, plain, reaches_the_host ? NULL : "is in plain host memory");
    EXPECT_CUDA(cudaMallocHost(&pinned, ARRAY_BYTES));
    try_in_every_place(self->group, memset(pinned, 0, ARRAY_BYTES), NULL);
    EXPECT_CUDA(cudaMalloc(&freed, 64 << 20));
    EXPECT_CUDA(cudaFree(freed));
    try_in_every_place(self->group, freed, "points to no memory");
}

static void host_memory_is_accepted_only_where_the_gpu_reaches_it(void **state)
{
    assert_true(run_job(1, try_host_memory, NULL));
    assert_true(run_job(1, try_host_memory, "as on a GH200"));
}

static void try_another_gpus_memory(struct rank *self)
{
    int can_reach = 0;
    EXPECT_CUDA(cudaSetDevice(1));
    void *foreign = on_device();
    /* The library comes to know it as this device's. */
    EXPECT_OK(syncbn_forward(
        NULL,
        &(syncbn_layer){
            .name = "eval", .channels = 1, .running_mean = foreign, .running_var = foreign},
        &(syncbn_batch){.dtype = SYNCBN_FLOAT32, .dims = 2, .sizes = {0, 1}, .device = SYNCBN_CUDA},
        &(syncbn_forward_args){0}));
    EXPECT_CUDA(cudaSetDevice(0));
    fill_arrays();
    try_in_every_place(self->group, foreign, "is on CUDA device 1");
    EXPECT_CUDA(cudaDeviceCanAccessPeer(&can_reach, 0, 1));
    if (can_reach) {
        EXPECT_CUDA(cudaDeviceEnablePeerAccess(1, 0));
        try_in_every_place(self->group, foreign, NULL);
    }
}

static void another_gpus_memory_is_accepted_only_with_peer_access(void **state)
{
    if (count_gpus() < 2)
        SKIP("it needs more GPUs");
    assert_true(run_job(1, try_another_gpus_memory, NULL));
}

JOB_TEST(memory_that_a_graph_allocates_is_accepted, 1)
{
    cudaStream_t stream = create_stream();
    cudaGraph_t graph = NULL;
    cudaGraphExec_t step = NULL;
    int64_t batches = 0;
    fill_arrays();
    EXPECT_OK(syncbn_prepare_cuda(self->group));
    EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_CUDA(cudaMallocAsync(&arrays[Y], ARRAY_BYTES, stream));
    EXPECT_CUDA(cudaMallocAsync(&arrays[SAVED], ARRAY_BYTES, stream));
    EXPECT_OK(call(self->group, false, stream));
    EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
    EXPECT_CUDA(cudaGraphInstantiateWithFlags(&step, graph, 0));
    EXPECT_CUDA(cudaGraphLaunch(step, stream));
    cuda_device.copy_out(&batches, arrays[BATCHES], sizeof batches);
    EXPECT(batches == 1);
    EXPECT_CUDA(cudaGraphExecDestroy(step));
    EXPECT_CUDA(cudaGraphDestroy(graph));
}

static void count_calls(struct rank *self)
{
    const unsigned long *calls = dlsym(RTLD_DEFAULT, "sim_calls");
    fill_arrays();
    for (int turn = 0; turn < 6; turn++) {
        unsigned long before = *calls;
        EXPECT_OK(call(self->group, turn % 2, NULL));
        /* The device, the capture, and one launch, or else two and an event. */
        EXPECT(turn < 2 || *calls - before == (uses_words() ? 3 : 5));
    }
}

static void a_steady_call_makes_few_calls_of_the_runtime(void **state)
{
    if (!is_simulated())
        SKIP("it needs the simulator");
    assert_true(run_job(1, count_calls, NULL));
}

static bool has_context(int device)
{
    int (*get_state)(int device, unsigned *flags, int *active), active = 0;
    const struct sbn_symbol symbols[] = {{"cuDevicePrimaryCtxGetState", &get_state}, {NULL, NULL}};
    EXPECT(!sbn_load_library("libcuda.so.1", symbols, &(struct sbn_error){0}));
    EXPECT(get_state(device, &(unsigned){0}, &active) == 0);
    return active;
}

static void *use_from_a_new_thread(void *argument)
{
    struct rank *self = argument;
    EXPECT_OK(simple_reduce(self->group, "from the host"));
    EXPECT_OK(syncbn_sit_out(self->group, NULL, 0, SYNCBN_HOST));
    EXPECT_OK(syncbn_check(self->group));
    syncbn_leave(self->group);
    self->group = NULL;
    return NULL;
}

static void stay_on_the_second_gpu(struct rank *self)
{
    pthread_t thread;
    EXPECT_CUDA(cudaSetDevice(1));
    fill_arrays();
    for (int step = 0; step < 2; step++)
        EXPECT_OK(call(self->group, false, NULL));
    EXPECT(!pthread_create(&thread, NULL, use_from_a_new_thread, self) &&
           !pthread_join(thread, NULL));
    EXPECT(has_context(1) && !has_context(0));
}

static void a_new_thread_makes_no_context_on_the_first_gpu(void **state)
{
    if (count_gpus() < 2)
        SKIP("it needs more GPUs");
    assert_true(run_job(1, stay_on_the_second_gpu, NULL));
}

static void meet_obstacles(struct rank *self)
{
    static const char *const cases[][2] = {
        {"old-driver",
         "serves CUDA 12.4 and syncbn was built with CUDA 13.0, so update the driver, "
         "or build syncbn with the nvcc of CUDA 12"},
        {"no-gpu", "CUDA_VISIBLE_DEVICES"},
        {"old-gpu", "CUDA_ARCHS"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        setenv("CUDA_SIM", cases[i][0], 1);
        EXPECT_ERROR(syncbn_prepare_cuda(self->group), SYNCBN_ERR_CUDA, cases[i][1]);
    }
}

static void a_driver_or_gpu_that_will_not_do_comes_with_a_remedy(void **state)
{
    if (!is_simulated())
        SKIP("it needs the simulator");
    assert_true(run_job(1, meet_obstacles, NULL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(host_memory_is_accepted_only_where_the_gpu_reaches_it),
        DAEMON_TEST(another_gpus_memory_is_accepted_only_with_peer_access),
        DAEMON_TEST(memory_that_a_graph_allocates_is_accepted),
        DAEMON_TEST(a_steady_call_makes_few_calls_of_the_runtime),
        DAEMON_TEST(a_new_thread_makes_no_context_on_the_first_gpu),
        DAEMON_TEST(a_driver_or_gpu_that_will_not_do_comes_with_a_remedy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
