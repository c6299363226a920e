/* The whole layer on the CPU, on tensors far past the cache, beside memcpy of the bytes that it
 * must move: forward reads x twice and writes y, and backward reads x and dy twice and writes dx.
 */
#include "tests/bench/bench.h"
#include "tests/bench/shapes.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/trial.h"

#include <stdio.h>

enum { TENSOR_BYTES = 128 << 20, ROUNDS = 11 };

struct memory {
    char *x, *grad_y, *result;
};

static double copy_seconds(const struct memory *memory)
{
    double started = now_seconds();
    memcpy(memory->result, memory->x, TENSOR_BYTES);
    return now_seconds() - started;
}

static void measure(const struct rank *self, const struct memory *memory, const syncbn_batch *batch)
{
    static double saved[2 * SHAPE_MOST_CHANNELS], gradients[2][SHAPE_MOST_CHANNELS];
    syncbn_layer layer = syncbn_layer_init("bn", batch->sizes[1]);
    syncbn_forward_args forward = {.x.data = memory->x, .y.data = memory->result, .saved = saved};
    syncbn_backward_args backward = {.x.data = memory->x,
                                     .grad_y.data = memory->grad_y,
                                     .saved = saved,
                                     .grad_x.data = memory->result,
                                     .grad_weight = gradients[0],
                                     .grad_bias = gradients[1]};
    struct comparison *times = comparison_create();
    for (int round = 0; round < ROUNDS; round++) {
        /* A copy makes two passes. */
        double floor = 4 * copy_seconds(memory) * (double)batch_bytes(batch) / TENSOR_BYTES;
        double started = now_seconds();
        EXPECT_OK(syncbn_forward(self->group, &layer, batch, &forward));
        EXPECT_OK(syncbn_backward(self->group, &layer, batch, &backward));
        comparison_add(times, (now_seconds() - started) * 1e6, floor * 1e6);
    }
    comparison_finish(times, &(struct row){"CPU layer past the cache, forward and backward",
                                           BATCH_NAME(batch), "a copy of 8 passes", 1.15});
}

static void measure_all(struct rank *self)
{
    struct memory memory = {aligned_alloc(64, TENSOR_BYTES), aligned_alloc(64, TENSOR_BYTES),
                            aligned_alloc(64, TENSOR_BYTES)};
    EXPECT(memory.x && memory.grad_y && memory.result);
    syncbn_dtype filled = 0;
    syncbn_batch batch;
    for (int index = 0; bench_batch(index, TENSOR_BYTES, &batch); index++) {
        if (batch.dtype != filled) {
            fill_with_noise(memory.x, TENSOR_BYTES, batch.dtype);
            memcpy(memory.grad_y, memory.x, TENSOR_BYTES);
            copy_seconds(&memory);
            filled = batch.dtype;
        }
        check_small_version(self->group, &host_device, &batch);
        measure(self, &memory, &batch);
    }
    free(memory.x);
    free(memory.grad_y);
    free(memory.result);
}

bool bench_kernels(void)
{
    return run_job(1, measure_all, NULL);
}
