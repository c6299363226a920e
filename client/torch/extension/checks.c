#include "client/torch/extension/checks.h"

/* Raises Unfit, with `rule` and then "is (2, 3) torch.float32 on cpu". */
static bool reject(PyObject *object, const char *rule, ...)
{
    va_list arguments;
    va_start(arguments, rule);
    OWNED text = PyUnicode_FromFormatV(rule, arguments);
    va_end(arguments);
    OWNED found = text ? CALL(bound.describe, object) : NULL;
    if (found)
        PyErr_Format(bound.Unfit, "%U is %U", text, found);
    return false;
}

static bool is_floating(const struct tensor *tensor)
{
    return tensor->dtype >= SYNCBN_FLOAT32 && tensor->dtype <= SYNCBN_BFLOAT16;
}

bool read_input(PyObject *object, bool is_resolved, struct tensor *x)
{
    if (!read_tensor(object, is_resolved, x))
        return false;
    return (x->object && is_floating(x) && x->device != OTHER_DEVICE && x->dims >= 2 &&
            x->dims <= SYNCBN_MAX_DIMS) ||
           reject(object,
                  "the input must have 2 to %d dimensions and a floating dtype of 16 bits or more, "
                  "on the CPU or CUDA; it",
                  SYNCBN_MAX_DIMS);
}

bool read_like(const struct tensor *x, const char *role, PyObject *object, struct tensor *tensor)
{
    if (!read_tensor(object, x->is_resolved, tensor))
        return false;
    if (!tensor->object || is_like(x, tensor))
        return true;
    OWNED wanted = CALL(bound.describe, x->object);
    return wanted && reject(object, "the input is %U, but %s", wanted, role);
}

bool read_mask(const struct tensor *x, PyObject *object, struct tensor *mask)
{
    if (!read_tensor(object, x->is_resolved, mask))
        return false;
    return !mask->object ||
           (mask->device == x->device && mask->dtype == BOOL && mask->dims == x->dims - 1 &&
            mask->sizes[0] == x->sizes[0] &&
            memcmp(mask->sizes + 1, x->sizes + 2, (x->dims - 2) * sizeof *x->sizes) == 0) ||
           reject(object, "the mask must be boolean, and as the input without its channels; it");
}

/* `*dtype` is 0 if both are None. */
static bool read_pair(const struct tensor *x, const char *roles, PyObject *const objects[2],
                      void *data[2], syncbn_dtype *dtype)
{
    *dtype = 0;
    for (int i = 0; i < 2; i++) {
        struct tensor tensor;
        if (!read_tensor(objects[i], x->is_resolved, &tensor))
            return false;
        data[i] = tensor.data;
        if (!tensor.object)
            continue;
        if (contiguous_length(&tensor) != x->sizes[1] || tensor.device != x->device ||
            !is_floating(&tensor) || (*dtype && tensor.dtype != (int)*dtype))
            return reject(objects[i],
                          "the input has %lld channels, so %s must be that long, on its device, "
                          "and of a floating dtype; one",
                          (long long)x->sizes[1], roles);
        *dtype = tensor.dtype;
    }
    return true;
}

bool read_parameters(const struct tensor *x, PyObject *const objects[2], syncbn_layer *layer)
{
    void *data[2] = {0};
    if (!read_pair(x, "weight and bias", objects, data, &layer->parameter_dtype))
        return false;
    layer->weight = data[0];
    layer->bias = data[1];
    return true;
}

bool read_running(const struct tensor *x, PyObject *const objects[3], syncbn_layer *layer)
{
    void *data[2] = {0};
    struct tensor counter;
    if (!read_pair(x, "the running statistics", objects, data, &layer->running_dtype) ||
        !read_tensor(objects[2], x->is_resolved, &counter))
        return false;
    layer->running_mean = data[0];
    layer->running_var = data[1];
    layer->num_batches_tracked = counter.data;
    return !counter.object ||
           (counter.dtype == INT64 && counter.device == x->device &&
            contiguous_length(&counter) == 1) ||
           reject(objects[2], "num_batches_tracked must be one int64 on the input's device; it");
}
