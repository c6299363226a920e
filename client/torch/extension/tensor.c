#include "client/torch/extension/tensor.h"

static int dtype_from_dlpack(const struct dlpack_tensor *found)
{
    if (found->type_code == DLPACK_FLOAT && found->bits == 16)
        return SYNCBN_FLOAT16;
    if (found->type_code == DLPACK_FLOAT)
        return found->bits == 32 ? SYNCBN_FLOAT32 : SYNCBN_FLOAT64;
    if (found->type_code == DLPACK_BFLOAT)
        return SYNCBN_BFLOAT16;
    if (found->type_code == DLPACK_BOOL)
        return BOOL;
    return found->type_code == DLPACK_INT && found->bits == 64 ? INT64 : OTHER_DTYPE;
}

static bool read_through_dlpack(struct tensor *tensor)
{
    struct dlpack_tensor found;
    if (bound.dlpack(tensor->object, &found) != 0)
        return false;
    tensor->data = found.data ? (char *)found.data + found.byte_offset : NULL;
    tensor->dtype = dtype_from_dlpack(&found);
    bool is_on_host = found.device_type == DLPACK_CPU || found.device_type == DLPACK_PINNED;
    tensor->device = is_on_host ? HOST : OTHER_DEVICE;
    if (found.device_type == DLPACK_CUDA)
        tensor->device = found.device_index;
    tensor->dims = found.dims;
    for (int dim = 0; dim < found.dims && dim < SYNCBN_MAX_DIMS; dim++) {
        tensor->sizes[dim] = found.sizes[dim];
        tensor->strides[dim] = found.strides[dim];
    }
    return true;
}

/* Takes over `tuple`. */
static bool take_dims(PyObject *tuple, int *dims, int64_t values[SYNCBN_MAX_DIMS])
{
    *dims = tuple ? (int)PyTuple_Size(tuple) : -1;
    for (int dim = 0; dim < *dims && dim < SYNCBN_MAX_DIMS; dim++)
        values[dim] = PyLong_AsLongLong(PyTuple_GetItem(tuple, dim));
    Py_XDECREF(tuple);
    return !PyErr_Occurred();
}

int find_dtype(PyObject *dtype)
{
    for (int code = SYNCBN_FLOAT32; code <= BOOL; code++)
        if (dtype == PyTuple_GetItem(bound.dtypes, code - SYNCBN_FLOAT32))
            return code;
    return OTHER_DTYPE;
}

/* Before PyTorch 2.10. It takes ten times as long. */
static bool read_through_attributes(struct tensor *tensor)
{
    PyObject *object = tensor->object;
    int64_t index;
    bool is_supported;
    if (!take_address(CALL(bound.data_ptr, object), &tensor->data) ||
        !take_dims(PyObject_GetAttr(object, names.shape), &tensor->dims, tensor->sizes) ||
        !take_dims(CALL(bound.stride, object), &tensor->dims, tensor->strides) ||
        !take_int(CALL(bound.get_device, object), &index) ||
        !take_bool(PyObject_GetAttr(object, index < 0 ? names.is_cpu : names.is_cuda),
                   &is_supported))
        return false;
    tensor->device = is_supported ? (int)index : OTHER_DEVICE;
    PyObject *dtype = PyObject_GetAttr(object, names.dtype);
    tensor->dtype = find_dtype(dtype);
    return take_nothing(dtype);
}

static bool read_fields(struct tensor *tensor)
{
    return bound.dlpack ? read_through_dlpack(tensor) : read_through_attributes(tensor);
}

static bool is_empty(const struct tensor *tensor)
{
    for (int dim = 0; dim < tensor->dims && dim < SYNCBN_MAX_DIMS; dim++)
        if (tensor->sizes[dim] == 0)
            return true;
    return false;
}

bool read_tensor(PyObject *object, bool is_resolved, struct tensor *tensor)
{
    tensor->is_resolved = is_resolved;
    tensor->object = object == Py_None ? NULL : object;
    tensor->data = NULL;
    if (object == Py_None)
        return true;
    PyObject *type = (PyObject *)Py_TYPE(object);
    bool is_negated = false;
    if ((type == bound.Tensor || type == bound.Parameter) &&
        (is_resolved || take_bool(CALL(bound.is_neg, object), &is_negated)) && !is_negated &&
        read_fields(tensor) && (tensor->data || is_empty(tensor)))
        return true;
    /* PyTorch raises a RuntimeError for what a sparse or nested tensor does not have. */
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError))
        return false;
    PyErr_Clear();
    OWNED kind = PyObject_GetAttrString(type, "__name__");
    if (kind)
        PyErr_Format(bound.Unfit, "a %S has no dense memory of its own; pass a plain tensor", kind);
    return false;
}

bool is_readable(PyObject *object, struct tensor *tensor)
{
    if (read_tensor(object, false, tensor))
        return tensor->object && tensor->dims <= SYNCBN_MAX_DIMS;
    if (PyErr_ExceptionMatches(bound.Unfit))
        PyErr_Clear();
    return false;
}

bool is_like(const struct tensor *x, const struct tensor *tensor)
{
    return tensor->device == x->device && tensor->dtype == x->dtype && tensor->dims == x->dims &&
           memcmp(tensor->sizes, x->sizes, x->dims * sizeof *x->sizes) == 0;
}

bool take_new_tensor(PyObject *object, struct tensor *tensor)
{
    tensor->object = object;
    return object && read_fields(tensor);
}

int64_t contiguous_length(const struct tensor *tensor)
{
    if (tensor->dims > SYNCBN_MAX_DIMS)
        return -1;
    int64_t length = 1;
    for (int dim = tensor->dims - 1; dim >= 0; dim--) {
        if (tensor->sizes[dim] > 1 && tensor->strides[dim] != length)
            return -1;
        length *= tensor->sizes[dim];
    }
    return length;
}
