/* The whole layer on the CPU, on tensors far past the cache, beside memcpy of the bytes that it
 * must move: forward reads x twice and writes y, and backward reads x and dy twice and writes dx.
 */
#include "kernels/cpu/variants.h"
#include "tests/bench/bench.h"
#include "tests/bench/shapes.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/trial.h"

#include <stdio.h>

enum { TENSOR_BYTES = 256 << 20, ROUNDS = 7 };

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
    struct comparison forwards = {0}, backwards = {0};
    for (int round = 0; round < ROUNDS; round++) {
        /* A copy makes two passes. */
        double pass = copy_seconds(memory) / 2 * (double)batch_bytes(batch) / TENSOR_BYTES;
        double started = now_seconds();
        EXPECT_OK(syncbn_forward(self->group, &layer, batch, &forward));
        double between = now_seconds();
        EXPECT_OK(syncbn_backward(self->group, &layer, batch, &backward));
        comparison_add(&backwards, now_seconds() - between, 5 * pass);
        comparison_add(&forwards, between - started, 3 * pass);
    }
    double ratios[] = {comparison_ratio(&forwards), comparison_ratio(&backwards)};
    printf("%s  %9.1f  %7.2f  %8.2f  %s\n", BATCH_NAME(batch),
           3e-9 * (double)batch_bytes(batch) / median(forwards.floor, ROUNDS), ratios[0], ratios[1],
           verdict(fmax(ratios[0], ratios[1]), 1.5));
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
    const struct sbn_cpu_variant *variant = sbn_cpu_variant(getenv("SYNCBN_CPU"));
    printf("\nThe CPU layer on %d MiB tensors, with the %s kernels on one thread, over a copy "
           "(target: at most 1.5)\n",
           TENSOR_BYTES >> 20, variant ? variant->name : "unknown");
    printf(BATCH_HEADING "  copy GB/s  forward  backward\n");
    return run_job(1, measure_all, NULL);
}
