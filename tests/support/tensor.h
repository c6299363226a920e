/* Test tensors: values in (N, C, ...) order, stored on a device in some way. */
#pragma once

#include "kernels/dtype.h"
#include "tests/support/device.h"

enum storage {
    DENSE, /* in the batch's layout, with no strides given */
    OTHER_LAYOUT,
    TRANSPOSED,
    CHANNEL_SLICE, /* of a tensor with more channels */
    CROPPED,       /* in every dimension */
    EVERY_OTHER,
    FLIPPED,
    STORAGE_KINDS,
    BROADCAST, /* one element, as the gradient of a sum is */
};

struct tensor {
    const struct device *device;
    syncbn_batch batch;
    int64_t elements;
    bool has_strides;
    int64_t strides[SYNCBN_MAX_DIMS];
    int64_t origin; /* of the first element in the allocation */
    size_t size;
    char *memory;
};

/* `lead` unused elements come first, which misaligns it. Without `values` it is full of NaN. */
struct tensor tensor_create(const struct device *device, const syncbn_batch *batch,
                            enum storage storage, int lead, const double *values);
struct tensor vector_create(const struct device *device, syncbn_dtype dtype, int64_t length,
                            const double *values);

/* NULL for an empty tensor, or one that is all zeros as a struct. */
void *tensor_data(const struct tensor *tensor);
syncbn_input tensor_input(const struct tensor *tensor);
syncbn_output tensor_output(const struct tensor *tensor);

/* The values, for the caller to free. Also checks that the gaps between them are untouched. */
double *tensor_read(const struct tensor *tensor);

void tensor_free(struct tensor *tensor);

double rounded_to(syncbn_dtype dtype, double value);
