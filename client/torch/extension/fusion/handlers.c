#include "client/torch/extension/fusion/handlers.h"

#include "client/torch/extension/fusion/attributes.h"
#include "client/torch/extension/fusion/values.h"
#include "client/torch/extension/tensor.h"
#include "client/torch/extension/usual_layer.h"

/* All borrowed. */
struct handled {
    PyObject *const *settings; /* the fields of its handler that follow the kind */
    struct pass *pass;
    PyObject *function, *tuple, *keywords;
    Py_ssize_t count; /* of the arguments, or -1 if some are named */
};

static PyObject *argument(const struct handled *call, int place)
{
    return PyTuple_GetItem(call->tuple, place);
}

static PyObject *not_implemented(void)
{
    return PyErr_Occurred() ? NULL : share(Py_NotImplemented);
}

/* The caller of each of these questions looks for an exception. */

static bool is_unobserved(void)
{
    bool found = false;
    for (Py_ssize_t i = 0, count = PyTuple_Size(bound.observer_checks); i < count && !found; i++)
        if (!take_bool(CALL(PyTuple_GetItem(bound.observer_checks, i)), &found))
            return false;
    return !found;
}

/* Whether norms.py would defer it, with no need to look closer. */
static bool has_no_obstacle(PyObject *layer, PyObject *link, PyObject *input)
{
    struct tensor x;
    bool may_be_masked;
    return is_a(input, bound.Tensor) && is_readable(input, &x) && x.device != OTHER_DEVICE &&
           is_unset(layer, names._syncbn_channel_last) &&
           is_unset(layer, names._syncbn_activation) && is_unobserved() &&
           take_bool(read_global(bound.blocks, names.are_used), &may_be_masked) && !may_be_masked &&
           exchanges_directly(layer, link);
}

static PyObject *handle_layer(const struct handled *call)
{
    if (call->count != 2)
        return not_implemented();
    PyObject *serves_installed = call->settings[0], *if_unusual = call->settings[1];
    PyObject *layer = argument(call, 0);
    OWNED x = pass_real(&call->pass->base, argument(call, 1));
    OWNED link = x ? PyObject_GetAttr(layer, names._syncbn) : NULL;
    if (!link || link == Py_None || !is_set(link, names.fuses) ||
        (serves_installed != Py_True && is_unset(link, names.is_converted) &&
         is_unset(link, names.is_wrapped)) ||
        PyErr_Occurred())
        return not_implemented();
    if (has_no_obstacle(layer, link, x))
        return defer(call->pass, bound.run_layer, layer, x);
    return PyErr_Occurred() ? NULL : CALL(if_unusual, call->pass, layer, x);
}

/* Whether each (owner, name, object) still holds. */
static bool are_unchanged(PyObject *attributes)
{
    for (Py_ssize_t i = 0, count = PyTuple_Size(attributes); i < count; i++) {
        PyObject *parts[3];
        OWNED found = unpack(PyTuple_GetItem(attributes, i), parts, 3)
                          ? PyObject_GetAttr(parts[0], parts[1])
                          : NULL;
        if (!found || found != parts[2])
            return false;
    }
    return true;
}

static PyObject *decline_as_wrapped(struct pass *pass)
{
    return PyErr_Occurred() ? NULL : decline(pass, bound.wrapped);
}

/* Takes over `answer`, which a reader has given. */
static PyObject *take_reading(struct pass *pass, PyObject *answer)
{
    OWNED taken = answer;
    PyObject *reading[2];
    /* PyTorch will say what is wrong with the arguments. */
    if (!taken && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Clear();
    if (!taken || taken == Py_None || !unpack(taken, reading, 2) || !PyBool_Check(reading[1]))
        return not_implemented();
    return take_activation(pass, reading[0], reading[1] == Py_True);
}

static PyObject *handle_activation(const struct handled *call)
{
    if (PyTuple_Size(call->tuple) == 0 || !is_pending(call->pass, argument(call, 0)))
        return not_implemented();
    if (!are_unchanged(call->settings[0]))
        return decline_as_wrapped(call->pass);
    OWNED rest = PyTuple_GetSlice(call->tuple, 1, PY_SSIZE_T_MAX);
    return rest ? take_reading(call->pass, PyObject_Call(call->settings[1], rest, call->keywords))
                : NULL;
}

static PyObject *handle_activation_module(const struct handled *call)
{
    if (call->count != 2 || !is_pending(call->pass, argument(call, 1)))
        return not_implemented();
    if (!are_unchanged(call->settings[0]))
        return decline_as_wrapped(call->pass);
    PyObject *read = call->settings[1], *options = call->settings[2];
    OWNED nothing = PyTuple_New(0);
    OWNED values = nothing ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; values && i < PyTuple_Size(options); i++) {
        PyObject *name = PyTuple_GetItem(options, i);
        OWNED value = find_plain_attribute(argument(call, 0), name);
        if (!value || PyDict_SetItem(values, name, value))
            return not_implemented();
    }
    return values ? take_reading(call->pass, PyObject_Call(read, nothing, values)) : NULL;
}

static PyObject *handle_identity(const struct handled *call)
{
    return call->count == 2 ? pass_settle(&call->pass->base, argument(call, 1)) : not_implemented();
}

static PyObject *handle_addition(const struct handled *call)
{
    if (call->count != 2)
        return not_implemented();
    PyObject *left = argument(call, 0), *right = argument(call, 1);
    if (is_a_scalar(left) && is_a_scalar(right)) {
        PyObject *sum = CALL(call->function, left, right);
        /* It fails again once the norm has run. */
        if (!sum && PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        return sum ? sum : not_implemented();
    }
    if (!are_unchanged(call->settings[0]))
        return decline_as_wrapped(call->pass);
    return take_addition(call->pass, left, right, call->settings[1] == Py_True);
}

static PyObject *handle_look_up(const struct handled *call)
{
    if (call->count < 2 || !has_plain_attribute(argument(call, 0), argument(call, 1)))
        return not_implemented();
    OWNED values = pass_unwrap_all(&call->pass->base, call->tuple);
    return values ? PyObject_Call(call->function, values, NULL) : NULL;
}

PyObject *run_handler(PyObject *handler, struct pass *pass, PyObject *function, PyObject *tuple,
                      PyObject *keywords)
{
    if (!PyTuple_Check(handler)) {
        OWNED named = keywords ? share(keywords) : PyDict_New();
        return named ? CALL(handler, pass, tuple, named) : NULL;
    }
    PyObject *fields[4] = {0};
    for (Py_ssize_t i = 0, count = PyTuple_Size(handler); i < count && i < 4; i++)
        fields[i] = PyTuple_GetItem(handler, i);
    const bool has_names = keywords && PyDict_Size(keywords) > 0;
    const struct handled call = {fields + 1, pass,     function,
                                 tuple,      keywords, has_names ? -1 : PyTuple_Size(tuple)};
#define HANDLE(kind)                                                                               \
    if (fields[0] == names.kind)                                                                   \
    return handle_##kind(&call)
    HANDLE(layer);
    HANDLE(activation);
    HANDLE(activation_module);
    HANDLE(identity);
    HANDLE(addition);
    HANDLE(look_up);
    return PyErr_Format(PyExc_TypeError, "%R is no handler", handler);
}
