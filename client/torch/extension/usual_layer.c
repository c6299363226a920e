#include "client/torch/extension/usual_layer.h"

#include "client/torch/extension/link.h"
#include "client/torch/extension/node.h"
#include "client/torch/extension/tensor.h"

/* Returns whether all were there, and sets no exception. */
static bool find_attributes(PyObject *state, PyObject *fields[FIELDS])
{
    PyObject *parameters = find_item(state, names._parameters),
             *buffers = find_item(state, names._buffers);
    PyObject *tracks = find_item(state, names.track_running_stats);
    fields[LINK] = find_item(state, names._syncbn);
    fields[EPS] = find_item(state, names.eps);
    fields[MOMENTUM] = find_item(state, names.momentum);
    fields[WEIGHT] = find_item(parameters, names.weight);
    fields[BIAS] = find_item(parameters, names.bias);
    fields[MEAN] = tracks == Py_False ? Py_None : find_item(buffers, names.running_mean);
    fields[VARIANCE] = tracks == Py_False ? Py_None : find_item(buffers, names.running_var);
    fields[BATCHES] = tracks == Py_False ? Py_None : find_item(buffers, names.num_batches_tracked);
    for (int i = 0; i < FIELDS; i++)
        if (!fields[i])
            return false;
    return tracks && PyBool_Check(tracks);
}

static bool is_dense(const struct tensor *x, bool channels_last)
{
    int64_t stride = channels_last ? x->sizes[1] : 1;
    for (int dim = x->dims - 1; dim >= 0; dim--) {
        bool is_innermost = channels_last && dim == 1;
        if (x->strides[dim] != (is_innermost ? 1 : stride))
            return false;
        stride *= is_innermost ? 1 : x->sizes[dim];
    }
    return true;
}

/* Whether layout.py would leave it as it is, on any device. */
static bool has_usual_strides(const struct tensor *x)
{
    if (x->dims < 2)
        return false;
    return is_dense(x, false) ||
           ((x->dims == 4 || x->dims == 5) && is_dense(x, true) && contiguous_length(x) < 0);
}

bool exchanges_directly(PyObject *layer, PyObject *link)
{
    bool is_connected, has_blocks, is_local = false;
    OWNED state = PyObject_GetAttr(layer, names.__dict__);
    return state && !find_item(state, names._is_replica) && is_set(layer, names.training) &&
           take_bool(link_is_connected(NULL, link), &is_connected) && is_connected &&
           take_bool(read_global(bound.blocks, names.are_used), &has_blocks) &&
           (!has_blocks || take_bool(CALL(bound.is_local), &is_local)) && !is_local;
}

/* Returns NULL with no exception if the call is not a usual one. */
static PyObject *normalize(PyObject *layer, struct node_call *call)
{
    PyObject **fields = call->fields;
    bool is_watched, has_graph;
    struct tensor x;
    if (!exchanges_directly(layer, fields[LINK]) || !is_unset(fields[LINK], names.run_skipping) ||
        !is_unset(fields[LINK], names.observer) || !find_watchers(&is_watched) || is_watched ||
        !is_readable(fields[X], &x) || !has_usual_strides(&x) ||
        !take_bool(PyObject_CallObject(bound.is_grad_enabled, NULL), &has_graph))
        return NULL;
    if (!has_graph)
        return take_first(layer_forward(fields, false, NULL));
    for (int i = 0; i < RESIDUAL && !call->wants_backward; i++)
        if (fields[i] != Py_None &&
            !take_bool(PyObject_GetAttr(fields[i], names.requires_grad), &call->wants_backward))
            return NULL;
    return call->wants_backward ? add_node(call, NULL) : NULL;
}

/* Returns None if the call is not a usual one. */
static PyObject *run(PyObject *layer, struct node_call *call)
{
    PyObject *const *fields = call->fields;
    OWNED y = normalize(layer, call);
    if (!y && PyErr_Occurred() && PyErr_ExceptionMatches(bound.Unfit))
        PyErr_Clear();
    if (y && is_set(fields[LINK], names.fuses))
        take_nothing(
            CALL(bound.note_call, layer, fields[X], fields[RESIDUAL], fields[ACTIVATION], y));
    return PyErr_Occurred() ? NULL : share(or_none(y));
}

PyObject *run_usual_call(PyObject *module, PyObject *arguments)
{
    struct node_call call = {.dispatch = Py_None};
    PyObject *layer, *object;
    return PyArg_UnpackTuple(arguments, "run_usual_call", 2, 2, &layer, &object) &&
                   read_call(object, call.fields)
               ? run(layer, &call)
               : NULL;
}

/* If not, the route asks again, and tells the other ranks. The caller looks for an exception. */
static bool takes_its_input(PyObject *layer, PyObject *x)
{
    bool takes = take_nothing(CALL_METHOD(layer, names._check_input_dim, x));
    if (!takes && PyErr_ExceptionMatches(PyExc_ValueError))
        PyErr_Clear();
    return takes;
}

PyObject *run_if_usual(PyObject *layer, PyObject *x, PyObject *residual, PyObject *activation,
                       PyObject *mask)
{
    struct node_call call = {
        .fields = {[X] = x, [RESIDUAL] = residual, [ACTIVATION] = activation, [MASK] = mask},
        .dispatch = Py_None};
    OWNED state = takes_its_input(layer, x) ? PyObject_GetAttr(layer, names.__dict__) : NULL;
    bool is_plain;
    if (!state || !take_bool(CALL(bound.has_no_properties, Py_TYPE(layer)), &is_plain) ||
        !is_plain || !find_attributes(state, call.fields))
        return PyErr_Occurred() ? NULL : share(Py_None);
    /* Another thread may change the layer while this one waits. */
    for (int i = 0; i < FIELDS; i++)
        Py_INCREF(call.fields[i]);
    PyObject *y = run(layer, &call);
    for (int i = 0; i < FIELDS; i++)
        Py_DECREF(call.fields[i]);
    return y;
}

PyObject *run_usual_layer(PyObject *module, PyObject *arguments)
{
    PyObject *layer, *x, *residual, *activation, *mask;
    return PyArg_UnpackTuple(arguments, "run_usual_layer", 5, 5, &layer, &x, &residual, &activation,
                             &mask)
               ? run_if_usual(layer, x, residual, activation, mask)
               : NULL;
}
