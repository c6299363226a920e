#include "tests/support/tensor.h"

#include <stdlib.h>

enum { UNTOUCHED = 0xff };

static int element_size(const struct tensor *tensor)
{
    return sbn_dtype_size((enum sbn_dtype)tensor->batch.dtype);
}

/* The dimension that is `place` from the innermost. */
static int dim_at(const syncbn_batch *batch, enum storage storage, int place)
{
    if (storage == TRANSPOSED)
        return place;
    bool channels_last = (batch->layout == SYNCBN_CHANNELS_LAST) != (storage == OTHER_LAYOUT);
    if (!channels_last || place == batch->dims - 1)
        return batch->dims - 1 - place;
    return place == 0 ? 1 : batch->dims - place;
}

static void lay_out(struct tensor *tensor, enum storage storage, int lead)
{
    const syncbn_batch *batch = &tensor->batch;
    int64_t stride = storage == EVERY_OTHER ? 2 : storage != BROADCAST, last = 0;
    tensor->origin = lead;
    tensor->elements = 1;
    for (int place = 0; place < batch->dims; place++) {
        int dim = dim_at(batch, storage, place);
        int64_t size = batch->sizes[dim];
        tensor->elements *= size;
        tensor->strides[dim] = storage == FLIPPED ? -stride : stride;
        last += (size - 1) * stride;
        stride *= size + (storage == CROPPED) + (storage == CHANNEL_SLICE && dim == 1 ? 8 : 0);
    }
    if (storage == FLIPPED)
        tensor->origin += last;
    tensor->size = tensor->elements ? (lead + last + 1) * element_size(tensor) : 0;
}

static int64_t place_of(const struct tensor *tensor, int64_t element)
{
    int64_t place = tensor->origin;
    for (int dim = tensor->batch.dims - 1; dim >= 0; dim--) {
        place += element % tensor->batch.sizes[dim] * tensor->strides[dim];
        element /= tensor->batch.sizes[dim];
    }
    return place;
}

struct tensor tensor_create(const struct device *device, const syncbn_batch *batch,
                            enum storage storage, int lead, const double *values)
{
    struct tensor tensor = {.device = device, .batch = *batch, .has_strides = storage != DENSE};
    lay_out(&tensor, storage, lead);
    if (tensor.size == 0)
        return tensor;
    char *staging = memset(allocate(tensor.size, 1), UNTOUCHED, tensor.size);
    for (int64_t i = 0; values && i < tensor.elements; i++)
        sbn_set((enum sbn_dtype)batch->dtype, staging, place_of(&tensor, i), values[i]);
    tensor.memory = device->copy_in(staging, tensor.size);
    free(staging);
    return tensor;
}

struct tensor vector_create(const struct device *device, syncbn_dtype dtype, int64_t length,
                            const double *values)
{
    return tensor_create(device, &(syncbn_batch){.dtype = dtype, .dims = 2, .sizes = {1, length}},
                         DENSE, 0, values);
}

void *tensor_data(const struct tensor *tensor)
{
    return tensor->memory ? tensor->memory + tensor->origin * element_size(tensor) : NULL;
}

syncbn_input tensor_input(const struct tensor *tensor)
{
    return (syncbn_input){tensor_data(tensor), tensor->has_strides ? tensor->strides : NULL};
}

syncbn_output tensor_output(const struct tensor *tensor)
{
    return (syncbn_output){tensor_data(tensor), tensor_input(tensor).strides};
}

double *tensor_read(const struct tensor *tensor)
{
    double *values = allocate(tensor->elements, sizeof *values);
    if (!tensor->memory)
        return values;
    unsigned char *staging = allocate(tensor->size, 1);
    tensor->device->copy_out(staging, tensor->memory, tensor->size);
    for (int64_t i = 0; i < tensor->elements; i++) {
        int64_t place = place_of(tensor, i);
        values[i] = sbn_get((enum sbn_dtype)tensor->batch.dtype, staging, place);
        memset(staging + place * element_size(tensor), UNTOUCHED, element_size(tensor));
    }
    for (size_t i = 0; i < tensor->size; i++)
        EXPECT(staging[i] == UNTOUCHED);
    free(staging);
    return values;
}

void tensor_free(struct tensor *tensor)
{
    if (tensor->memory)
        tensor->device->release(tensor->memory, tensor->size);
    tensor->memory = NULL;
}

double rounded_to(syncbn_dtype dtype, double value)
{
    union {
        double wide;
        float narrow;
        uint16_t half;
    } element = {0};
    sbn_set((enum sbn_dtype)dtype, &element, 0, value);
    return sbn_get((enum sbn_dtype)dtype, &element, 0);
}
