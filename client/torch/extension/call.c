#include "client/torch/extension/call.h"

static bool describe_batch(const struct tensor *x, syncbn_batch *batch)
{
    batch->dtype = x->dtype;
    batch->dims = x->dims;
    memcpy(batch->sizes, x->sizes, sizeof batch->sizes);
    if (x->device != HOST) {
        batch->device = SYNCBN_CUDA;
        return take_address(call_with_int(bound.current_stream, x->device), &batch->stream);
    }
    int64_t threads;
    if (!take_int(PyObject_CallObject(bound.get_num_threads, NULL), &threads))
        return false;
    batch->threads = (unsigned)threads;
    batch->run_on_threads = bound.run_on_threads;
    return true;
}

static bool read_activation(PyObject *activation, syncbn_fusion *fusion)
{
    fusion->activation = code_of(activation);
    PyObject *slope = PyErr_Occurred() ? NULL : PyTuple_GetItem(activation, 1);
    fusion->negative_slope = slope ? PyFloat_AsDouble(slope) : 0;
    return !PyErr_Occurred();
}

bool begin_call(struct call *call, PyObject *x, bool is_resolved, PyObject *const parameters[2],
                PyObject *activation)
{
    if (!read_input(x, is_resolved, &call->x))
        return false;
    call->layer.channels = call->x.sizes[1];
    call->layer.training = true;
    return read_parameters(&call->x, parameters, &call->layer) &&
           read_activation(activation, &call->fusion) && describe_batch(&call->x, &call->batch);
}

bool add_mask(struct call *call, PyObject *mask)
{
    if (!read_mask(&call->x, mask, &call->mask))
        return false;
    call->fusion.mask = as_input(&call->mask);
    return true;
}

bool add_coefficients(struct call *call, PyObject *coefficients)
{
    struct tensor tensor;
    if (!read_tensor(coefficients, true, &tensor))
        return false;
    call->fusion.coefficients = tensor.data;
    return true;
}

bool take_name(struct call *call, PyObject *name)
{
    call->name = name ? PyObject_GetAttr(name, names.encoded) : NULL;
    Py_XDECREF(name);
    call->layer.name = call->name ? PyBytes_AsString(call->name) : NULL;
    return call->layer.name != NULL;
}

bool take_storage(struct call *call, PyObject *storage)
{
    void *data;
    call->storage = storage;
    if (!storage || !take_address(CALL(bound.storage_data_ptr, storage), &data))
        return false;
    call->saved = data;
    call->fusion.parameters = call->saved + call->x.sizes[1] * 2;
    call->fusion.valid = call->saved + call->x.sizes[1] * 4;
    return true;
}

bool add_saved(struct call *call, PyObject *saved)
{
    if (!PyObject_TypeCheck(saved, (PyTypeObject *)bound.Tensor))
        return take_storage(call, share(saved));
    struct tensor values;
    if (!read_tensor(saved, call->x.is_resolved, &values) ||
        !take_storage(call, CALL_METHOD(saved, names.untyped_storage)))
        return false;
    return (values.dtype == SYNCBN_FLOAT64 && values.device == call->x.device &&
            values.data == call->saved && contiguous_length(&values) == length_of_saved(call)) ||
           PyErr_Format(bound.Unfit, "its statistics have come back in another form");
}

void end_call(struct call *call)
{
    Py_XDECREF(call->name);
    Py_XDECREF(call->storage);
}
