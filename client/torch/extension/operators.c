#include "client/torch/extension/operators.h"

#include "client/torch/extension/backward.h"
#include "client/torch/extension/forward.h"
#include "client/torch/extension/link.h"

/* They begin with the fields of Forward and Backward in operators.py. */
struct forward {
    PyObject *x, *weight, *bias, *residual, *anchor, *mean, *variance, *batches, *activation,
        *negative_slope, *eps, *momentum, *mask, *wants_backward, *transforms, *key, *token,
        *version, *recomputes, *first, *saved;
};

struct backward {
    PyObject *grad_y, *x, *gate, *weight, *mask, *saved, *activation, *negative_slope,
        *parameter_dtype, *wanted, *transforms, *key, *token, *other_grad_y, *grads[INPUTS];
};

union fields {
    struct forward forward;
    struct backward backward;
    PyObject *items[sizeof(struct forward) / sizeof(PyObject *)];
};

/* `rest` is NULL, or the arguments after the fields. */
typedef PyObject *kernel(const union fields *given, PyObject *rest);

static PyObject *run(kernel *function, size_t size, PyObject *fallback, PyObject *arguments)
{
    const Py_ssize_t count = (Py_ssize_t)(size / sizeof(PyObject *));
    union fields given;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!(given.items[i] = PyTuple_GetItem(arguments, i)))
            return NULL;
    const bool has_rest = PyTuple_Size(arguments) > count;
    OWNED rest = has_rest ? PyTuple_GetSlice(arguments, count, PY_SSIZE_T_MAX) : NULL;
    PyObject *results = has_rest && !rest ? NULL : function(&given, rest);
    if (results || !PyErr_ExceptionMatches(bound.Unfit))
        return results;
    OWNED error = take_error();
    return CALL(fallback, error, arguments);
}

static PyObject *run_forward(const union fields *given, PyObject *earlier)
{
    const struct forward *in = &given->forward;
    OWNED link = find_connected_link(in->key, in->token);
    OWNED activation = link ? PyTuple_Pack(2, in->activation, in->negative_slope) : NULL;
    PyObject *const fields[FIELDS] = {in->x,      in->weight,   in->bias,     in->residual,
                                      in->mean,   in->variance, in->batches,  link,
                                      activation, in->eps,      in->momentum, in->mask};
    const struct places places = {in->first, in->saved, earlier, in->transforms == Py_True};
    return activation ? layer_forward(fields, in->wants_backward == Py_True, &places) : NULL;
}

static PyObject *run_backward(const union fields *given, PyObject *convolution)
{
    const struct backward *in = &given->backward;
    OWNED link = find_connected_link(in->key, in->token);
    OWNED activation = link ? PyTuple_Pack(2, in->activation, in->negative_slope) : NULL;
    const struct backward_call call = {.link = link,
                                       .grad_y = in->grad_y,
                                       .other_grad_y = in->other_grad_y,
                                       .kept = {in->x, in->gate, in->weight, in->mask},
                                       .saved = in->saved,
                                       .activation = activation,
                                       .parameter_dtype = in->parameter_dtype,
                                       .grads = in->grads,
                                       .transforms = in->transforms == Py_True,
                                       .convolution = convolution};
    return activation ? layer_backward(&call) : NULL;
}

static PyObject *forward_into(PyObject *fallback, PyObject *arguments)
{
    return run(run_forward, sizeof(struct forward), fallback, arguments);
}

static PyObject *backward_into(PyObject *fallback, PyObject *arguments)
{
    return run(run_backward, sizeof(struct backward), fallback, arguments);
}

PyObject *operator_forward(PyObject *module, PyObject *fallback)
{
    static PyMethodDef method = {"forward_into", forward_into, METH_VARARGS, NULL};
    return PyCFunction_NewEx(&method, fallback, NULL);
}

PyObject *operator_backward(PyObject *module, PyObject *fallback)
{
    static PyMethodDef method = {"backward_into", backward_into, METH_VARARGS, NULL};
    return PyCFunction_NewEx(&method, fallback, NULL);
}
