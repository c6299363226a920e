#include "client/torch/extension/operators.h"

#include "client/torch/extension/backward.h"
#include "client/torch/extension/forward.h"

/* Between `fallback` or `earlier` and the results are the fields of Forward and Backward in
 * operators.py. */
struct forward {
    PyObject *fallback, *earlier, *x, *weight, *bias, *residual, *anchor, *mean, *variance,
        *batches, *activation, *negative_slope, *eps, *momentum, *mask, *wants_backward,
        *transforms, *key, *token, *version, *recomputes, *first, *saved;
};

struct backward {
    PyObject *fallback, *grad_y, *x, *gate, *weight, *mask, *saved, *activation, *negative_slope,
        *parameter_dtype, *wanted, *transforms, *key, *token, *other_grad_y, *grads[INPUTS];
};

#define ITEMS(type) (int)(sizeof(type) / sizeof(PyObject *))

/* Returns `results`, or after Unfit what `fallback` makes of that and the arguments from `first`.
 */
static PyObject *or_fall_back(PyObject *results, PyObject *fallback, PyObject *arguments,
                              Py_ssize_t first)
{
    if (results || !PyErr_ExceptionMatches(bound.Unfit))
        return results;
    OWNED error = take_error();
    OWNED given = PyTuple_GetSlice(arguments, first, PY_SSIZE_T_MAX);
    return given ? CALL(fallback, error, given) : NULL;
}

static PyObject *run_forward(const struct forward *in)
{
    OWNED link = CALL(bound.find_link, in->key, in->token, Py_True);
    OWNED activation = link ? PyTuple_Pack(2, in->activation, in->negative_slope) : NULL;
    PyObject *const fields[FIELDS] = {in->x,      in->weight,   in->bias,     in->residual,
                                      in->mean,   in->variance, in->batches,  link,
                                      activation, in->eps,      in->momentum, in->mask};
    const struct places places = {in->first, in->saved, in->earlier, in->transforms == Py_True};
    return activation ? layer_forward(fields, in->wants_backward == Py_True, &places) : NULL;
}

PyObject *operator_forward(PyObject *module, PyObject *arguments)
{
    union {
        struct forward as;
        PyObject *items[ITEMS(struct forward)];
    } given;
    if (!unpack(arguments, given.items, ITEMS(struct forward)))
        return NULL;
    return or_fall_back(run_forward(&given.as), given.as.fallback, arguments, 2);
}

static PyObject *run_backward(const struct backward *in, PyObject *convolution)
{
    OWNED link = CALL(bound.find_link, in->key, in->token, Py_True);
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
                                       .convolution =
                                           PyTuple_Size(convolution) > 0 ? convolution : NULL};
    return activation ? layer_backward(&call) : NULL;
}

PyObject *operator_backward(PyObject *module, PyObject *arguments)
{
    union {
        struct backward as;
        PyObject *items[ITEMS(struct backward)];
    } given;
    for (int i = 0; i < ITEMS(struct backward); i++)
        if (!(given.items[i] = PyTuple_GetItem(arguments, i)))
            return NULL;
    OWNED rest = PyTuple_GetSlice(arguments, ITEMS(struct backward), PY_SSIZE_T_MAX);
    return or_fall_back(rest ? run_backward(&given.as, rest) : NULL, given.as.fallback, arguments,
                        1);
}
