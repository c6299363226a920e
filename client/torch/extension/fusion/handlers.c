#include "client/torch/extension/fusion/handlers.h"

#include "client/torch/extension/fusion/attributes.h"
#include "client/torch/extension/fusion/pending.h"
#include "client/torch/extension/fusion/values.h"
#include "client/torch/extension/tensor.h"
#include "client/torch/extension/usual_layer.h"

/* What Python has bound to a handler, and then what every handler gets. All borrowed. */
struct handled {
    PyObject *settings[2];
    struct pass *pass;
    PyObject *tuple, *keywords;
};

static bool read_handled(PyObject *arguments, struct handled *call)
{
    return PyArg_ParseTuple(arguments, "OOO!O!O!", &call->settings[0], &call->settings[1],
                            bound.Pass, &call->pass, &PyTuple_Type, &call->tuple, &PyDict_Type,
                            &call->keywords);
}

static bool has_two_arguments(const struct handled *call)
{
    return PyTuple_Size(call->tuple) == 2 && PyDict_Size(call->keywords) == 0;
}

static PyObject *not_implemented(void)
{
    return PyErr_Occurred() ? NULL : share(Py_NotImplemented);
}

/* The caller of each of these questions looks for an exception. */

static bool sounds_no_alarm(void)
{
    bool sounds = false;
    for (Py_ssize_t i = 0, count = PyTuple_Size(bound.alarms); i < count && !sounds; i++)
        if (!take_bool(CALL(PyTuple_GetItem(bound.alarms, i)), &sounds))
            return false;
    return !sounds;
}

/* Whether norms.py would defer it, with no need to look closer. */
static bool has_no_obstacle(PyObject *layer, PyObject *link, PyObject *input)
{
    struct tensor x;
    bool may_be_masked;
    return is_a(input, bound.Tensor) && is_readable(input, &x) && x.device != OTHER_DEVICE &&
           is_unset(layer, names._syncbn_channel_last) &&
           is_unset(layer, names._syncbn_activation) && sounds_no_alarm() &&
           take_bool(read_global(bound.blocks, names.are_used), &may_be_masked) && !may_be_masked &&
           exchanges_directly(layer, link);
}

PyObject *handle_layer(PyObject *module, PyObject *arguments)
{
    struct handled call;
    if (!read_handled(arguments, &call) || !has_two_arguments(&call))
        return not_implemented();
    PyObject *serves_installed = call.settings[0], *look_closer = call.settings[1];
    PyObject *layer = PyTuple_GetItem(call.tuple, 0);
    OWNED x = pass_real(&call.pass->base, PyTuple_GetItem(call.tuple, 1));
    OWNED link = x ? PyObject_GetAttr(layer, names._syncbn) : NULL;
    if (!link || link == Py_None || !is_set(link, names.fuses) ||
        (serves_installed != Py_True && is_unset(link, names.is_converted) &&
         is_unset(link, names.is_wrapped)) ||
        PyErr_Occurred())
        return not_implemented();
    if (has_no_obstacle(layer, link, x))
        return defer(call.pass, bound.run_layer, layer, x);
    return PyErr_Occurred() ? NULL : CALL(look_closer, call.pass, layer, x);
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

/* The caller looks for an exception. */
static PyObject *read_options(PyObject *module, PyObject *options)
{
    OWNED values = PyDict_New();
    for (Py_ssize_t i = 0, count = PyTuple_Size(options); values && i < count; i++) {
        PyObject *name = PyTuple_GetItem(options, i);
        OWNED value = find_plain_attribute(module, name);
        if (!value || PyDict_SetItem(values, name, value))
            return NULL;
    }
    return share(values);
}

PyObject *handle_activation(PyObject *module, PyObject *arguments)
{
    struct handled call;
    PyObject *reader[2], *reading[2];
    if (!read_handled(arguments, &call) || !unpack(call.settings[1], reader, 2))
        return NULL;
    PyObject *read = reader[0], *options = reader[1];
    const bool is_a_forward = options != Py_None;
    const Py_ssize_t count = PyTuple_Size(call.tuple), place = is_a_forward;
    if (count <= place || !is_pending(call.pass, PyTuple_GetItem(call.tuple, place)) ||
        (is_a_forward && !has_two_arguments(&call)))
        return not_implemented();
    if (!are_unchanged(call.settings[0]))
        return decline_as_wrapped(call.pass);
    OWNED keywords =
        is_a_forward ? read_options(PyTuple_GetItem(call.tuple, 0), options) : share(call.keywords);
    OWNED rest = keywords ? PyTuple_GetSlice(call.tuple, place + 1, count) : NULL;
    OWNED answer = rest ? PyObject_Call(read, rest, keywords) : NULL;
    /* PyTorch will say what is wrong with the arguments. */
    if (!answer && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Clear();
    if (!answer || answer == Py_None || !unpack(answer, reading, 2) || !PyBool_Check(reading[1]))
        return not_implemented();
    return take_activation(call.pass, reading[0], reading[1] == Py_True);
}

PyObject *handle_addition(PyObject *module, PyObject *arguments)
{
    struct handled call;
    if (!read_handled(arguments, &call) || !has_two_arguments(&call))
        return not_implemented();
    PyObject *left = PyTuple_GetItem(call.tuple, 0), *right = PyTuple_GetItem(call.tuple, 1);
    if (!are_unchanged(call.settings[0]))
        return decline_as_wrapped(call.pass);
    return take_addition(call.pass, left, right, call.settings[1] == Py_True);
}
