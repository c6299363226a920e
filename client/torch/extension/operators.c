#include "client/torch/extension/operators.h"

#include "client/torch/extension/backward.h"
#include "client/torch/extension/forward.h"
#include "client/torch/extension/tensor.h"

/* The members after `fallback` and `earlier` are those of Forward and Backward in operators.py. */
struct forward {
    PyObject *fallback, *earlier, *x, *weight, *bias, *residual, *anchor, *mean, *variance,
        *batches, *activation, *negative_slope, *eps, *momentum, *mask, *wants_backward,
        *transforms, *key, *token, *version, *recomputes;
};

struct backward {
    PyObject *fallback, *grad_y, *x, *gate, *weight, *mask, *saved, *activation, *negative_slope,
        *parameter_dtype, *wanted, *transforms, *key, *token, *other_grad_y;
};

/* Returns `results`, or after Unfit what `fallback` makes of that and the arguments from `first`.
 */
static PyObject *or_fall_back(PyObject *results, PyObject *fallback, PyObject *arguments,
                              Py_ssize_t first)
{
    if (results || !PyErr_ExceptionMatches(bound.Unfit))
        return results;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *given = PyTuple_GetSlice(arguments, first, PY_SSIZE_T_MAX);
    results = given ? CALL(fallback, error, given) : NULL;
    Py_XDECREF(given);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return results;
}

static PyObject *coefficients_if(bool are_wanted, PyObject *x)
{
    return are_wanted ? CALL(bound.new_coefficients, x) : Py_BuildValue("");
}

static PyObject *with_saved_as_a_tensor(PyObject *results)
{
    PyObject *first_and_saved[2];
    PyObject *saved = results && unpack(results, first_and_saved, 2)
                          ? CALL(bound.as_tensor, first_and_saved[1])
                          : NULL;
    PyObject *pair = saved ? PyTuple_Pack(2, first_and_saved[0], saved) : NULL;
    Py_XDECREF(saved);
    Py_XDECREF(results);
    return pair;
}

PyObject *operator_forward(PyObject *module, PyObject *arguments)
{
    union {
        struct forward as;
        PyObject *items[sizeof(struct forward) / sizeof(PyObject *)];
    } given;
    if (!unpack(arguments, given.items, sizeof given.items / sizeof(PyObject *)))
        return NULL;
    const struct forward *in = &given.as;
    PyObject *link = CALL(bound.connect, in->key, in->token);
    PyObject *activation = link ? PyTuple_Pack(2, in->activation, in->negative_slope) : NULL;
    PyObject *coefficients = activation ? coefficients_if(in->transforms != Py_True, in->x) : NULL;
    PyObject *const fields[FIELDS] = {in->x,      in->weight,   in->bias,     in->residual,
                                      in->mean,   in->variance, in->batches,  link,
                                      activation, in->eps,      in->momentum, in->mask};
    PyObject *results = coefficients ? layer_forward(fields, in->wants_backward == Py_True,
                                                     in->earlier, coefficients)
                                     : NULL;
    Py_XDECREF(coefficients);
    Py_XDECREF(activation);
    Py_XDECREF(link);
    return or_fall_back(with_saved_as_a_tensor(results), in->fallback, arguments, 2);
}

/* Hooks may have changed it. Its storage tells which forward call it comes from. */
static PyObject *storage_of(PyObject *saved, PyObject *grad_y)
{
    struct tensor values, like;
    void *start;
    if (!read_tensor(saved, &values) || !read_tensor(grad_y, &like))
        return NULL;
    PyObject *storage = CALL_METHOD(saved, names.untyped_storage);
    if (storage && take_address(CALL(bound.storage_data_ptr, storage), &start)) {
        if (values.dtype == SYNCBN_FLOAT64 && values.device == like.device &&
            values.data == start && contiguous_length(&values) >= 0)
            return storage;
        PyErr_SetString(bound.Unfit, "its statistics have come back in another form");
    }
    Py_XDECREF(storage);
    return NULL;
}

/* Takes over what layer_backward has returned. */
static PyObject *flatten(PyObject *results)
{
    PyObject *grads = results ? PyTuple_GetSlice(results, 0, INPUTS) : NULL;
    PyObject *more = grads ? PyTuple_GetItem(results, INPUTS) : Py_None;
    PyObject *all = more == Py_None ? grads : PySequence_Concat(grads, more);
    if (all != grads)
        Py_DECREF(grads);
    Py_XDECREF(results);
    return all;
}

PyObject *operator_backward(PyObject *module, PyObject *arguments)
{
    enum { OWN = sizeof(struct backward) / sizeof(PyObject *) };
    union {
        struct backward as;
        PyObject *items[OWN];
    } given;
    for (int i = 0; i < OWN; i++)
        given.items[i] = PyTuple_GetItem(arguments, i);
    const struct backward *in = &given.as;
    bool wants_x;
    if (PyErr_Occurred() || !take_bool(PySequence_GetItem(in->wanted, X), &wants_x))
        return NULL;
    struct backward_call call = {.grad_y = in->grad_y,
                                 .other_grad_y = in->other_grad_y,
                                 .kept = {in->x, in->gate, in->weight, in->mask},
                                 .parameter_dtype = in->parameter_dtype,
                                 .wanted = in->wanted};
    PyObject *rest = PyTuple_GetSlice(arguments, OWN, PY_SSIZE_T_MAX);
    call.convolution = rest && PyTuple_Size(rest) > 0 ? rest : NULL;
    call.link = rest ? CALL(bound.connect, in->key, in->token) : NULL;
    call.saved = call.link ? storage_of(in->saved, in->grad_y) : NULL;
    call.activation = call.saved ? PyTuple_Pack(2, in->activation, in->negative_slope) : NULL;
    call.coefficients =
        call.activation ? coefficients_if(wants_x && in->transforms != Py_True, in->grad_y) : NULL;
    PyObject *results = call.coefficients ? flatten(layer_backward(&call)) : NULL;
    Py_XDECREF(call.coefficients);
    Py_XDECREF(call.activation);
    Py_XDECREF(call.saved);
    Py_XDECREF(call.link);
    Py_XDECREF(rest);
    return or_fall_back(results, in->fallback, arguments, 1);
}
