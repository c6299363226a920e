#include "tests/support/small_layer.h"

#include <stdlib.h>
#include <string.h>

struct small_layer small_layer_create(const struct device *device)
{
    struct small_layer small = {vector_create(device, SYNCBN_FLOAT64, 5, (double[]){0, 1, 0, 0, 0}),
                                syncbn_layer_init("small", 1), device};
    double *state = tensor_data(&small.state);
    small.layer.running_mean = state;
    small.layer.running_var = state + 1;
    small.layer.num_batches_tracked = (int64_t *)(state + 2);
    return small;
}

syncbn_status small_layer_forward(syncbn_group *group, const struct small_layer *small, int count,
                                  double value)
{
    const struct device *device = small->device;
    syncbn_batch batch = {
        .dtype = SYNCBN_FLOAT64, .dims = 2, .sizes = {count, 1}, .device = device->kind};
    struct tensor x = tensor_create(device, &batch, DENSE, 0, &value);
    syncbn_forward_args args = {.x = tensor_input(&x),
                                .y = tensor_output(&x),
                                .saved = (double *)tensor_data(&small->state) + 3};
    syncbn_status status = syncbn_forward(group, &small->layer, &batch, &args);
    if (!status)
        status = syncbn_check(group);
    tensor_free(&x);
    return status;
}

void small_layer_finish(struct small_layer *small, double mean, double variance, int64_t batches)
{
    double *state = tensor_read(&small->state);
    EXPECT_NEAR(state[0], mean, 1e-15);
    EXPECT_NEAR(state[1], variance, 1e-15);
    int64_t counted;
    memcpy(&counted, &state[2], sizeof counted);
    EXPECT(counted == batches);
    free(state);
    tensor_free(&small->state);
}
