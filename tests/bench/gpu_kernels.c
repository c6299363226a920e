/* A layer far larger than the cache, in a group of one, beside a device copy of its bytes. */
#include "kernels/dtype.h"
#include "tests/bench/bench.h"
#include "tests/bench/gpu.h"
#include "tests/bench/shapes.h"
#include "tests/cuda/gpu.h"
#include "tests/support/process.h"

#include <stdio.h>
#include <stdlib.h>

static int rounds = 7, repeats = 5;

static struct {
    struct cudaDeviceProp properties;
    cudaStream_t stream;
    size_t tensor_bytes;
    void *x, *grad_y, *result;
    double *saved;
} gpu;

static void *zeroed(size_t size)
{
    void *memory = NULL;
    EXPECT_CUDA(cudaMalloc(&memory, size));
    EXPECT_CUDA(cudaMemsetAsync(memory, 0, size, gpu.stream));
    return memory;
}

static void set_up(void)
{
    EXPECT_CUDA(cudaGetDeviceProperties(&gpu.properties, 0));
    gpu.stream = create_stream();
    gpu.tensor_bytes = 6 * (size_t)gpu.properties.l2CacheSize;
    if (gpu.tensor_bytes < (rounds > 1 ? 128U : 7U) << 20)
        gpu.tensor_bytes = (rounds > 1 ? 128U : 7U) << 20;
    gpu.x = zeroed(gpu.tensor_bytes);
    gpu.grad_y = zeroed(gpu.tensor_bytes);
    gpu.result = zeroed(gpu.tensor_bytes);
    gpu.saved = zeroed(sizeof(double[2][SHAPE_MOST_CHANNELS]));
    EXPECT_CUDA(cudaDeviceSynchronize());
}

static void fill(syncbn_dtype dtype)
{
    void *noise = allocate(gpu.tensor_bytes, 1);
    fill_with_noise(noise, gpu.tensor_bytes, dtype);
    EXPECT_CUDA(cudaMemcpy(gpu.x, noise, gpu.tensor_bytes, cudaMemcpyDefault));
    EXPECT_CUDA(cudaMemcpy(gpu.grad_y, noise, gpu.tensor_bytes, cudaMemcpyDefault));
    EXPECT_CUDA(cudaDeviceSynchronize());
    free(noise);
}

static void run_both_passes(syncbn_group *group, const syncbn_batch *batch)
{
    const syncbn_layer layer = syncbn_layer_init("bench", batch->sizes[1]);
    const syncbn_forward_args forward = {.x.data = gpu.x, .y.data = gpu.result, .saved = gpu.saved};
    const syncbn_backward_args backward = {
        .x.data = gpu.x, .grad_y.data = gpu.grad_y, .saved = gpu.saved, .grad_x.data = gpu.result};
    EXPECT_OK(syncbn_forward(group, &layer, batch, &forward));
    EXPECT_OK(syncbn_backward(group, &layer, batch, &backward));
}

/* A copy makes two passes. */
static void copy_8_passes(syncbn_group *group, const syncbn_batch *batch)
{
    size_t size = sbn_dtype_size((enum sbn_dtype)batch->dtype);
    for (int dim = 0; dim < batch->dims; dim++)
        size *= batch->sizes[dim];
    for (int copy = 0; copy < 4; copy++)
        EXPECT_CUDA(cudaMemcpyAsync(gpu.result, gpu.x, size, cudaMemcpyDefault, gpu.stream));
}

static double microseconds_each(void (*run)(syncbn_group *, const syncbn_batch *),
                                syncbn_group *group, const syncbn_batch *batch)
{
    double started = now_seconds();
    for (int i = 0; i < repeats; i++)
        run(group, batch);
    EXPECT_CUDA(cudaStreamSynchronize(gpu.stream));
    return (now_seconds() - started) * 1e6 / repeats;
}

static void time_batch(syncbn_group *group, const syncbn_batch *batch)
{
    struct comparison *times = comparison_create();
    for (int round = 0; round < rounds; round++)
        comparison_add(times, microseconds_each(run_both_passes, group, batch),
                       microseconds_each(copy_8_passes, group, batch));
    comparison_finish(
        times, &(struct row){uses_words() ? "Large GPU layer, in words" : "Large GPU layer, fenced",
                             BATCH_NAME(batch), "a device copy of 8 passes", 1 / 0.9});
}

void time_kernels(struct rank *self)
{
    if (is_brief)
        rounds = repeats = 1;
    set_up();
    printf("On %s, with tensors of %zu MiB\n", gpu.properties.name, gpu.tensor_bytes >> 20);
    syncbn_dtype filled = 0;
    syncbn_batch batch;
    for (int index = 0; bench_batch(index, gpu.tensor_bytes, &batch);
         index += rounds > 1 ? 1 : 17) {
        if (batch.dtype != filled)
            fill(filled = batch.dtype);
        check_small_version(self->group, &cuda_device, &batch);
        batch.device = SYNCBN_CUDA;
        batch.stream = gpu.stream;
        time_batch(self->group, &batch);
    }
}
