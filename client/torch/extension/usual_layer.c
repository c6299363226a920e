#include "client/torch/extension/usual_layer.h"

#include "client/torch/extension/node.h"
#include "client/torch/extension/tensor.h"

static PyObject *find(PyObject *dictionary, PyObject *name)
{
    return dictionary ? PyDict_GetItem(dictionary, name) : NULL;
}

/* Returns whether all were there, and sets no exception. */
static bool find_attributes(PyObject *state, PyObject *fields[FIELDS])
{
    PyObject *parameters = find(state, names._parameters), *buffers = find(state, names._buffers);
    PyObject *tracks = find(state, names.track_running_stats);
    fields[LINK] = find(state, names._syncbn);
    fields[EPS] = find(state, names.eps);
    fields[MOMENTUM] = find(state, names.momentum);
    fields[WEIGHT] = find(parameters, names.weight);
    fields[BIAS] = find(parameters, names.bias);
    fields[MEAN] = tracks == Py_False ? Py_None : find(buffers, names.running_mean);
    fields[VARIANCE] = tracks == Py_False ? Py_None : find(buffers, names.running_var);
    fields[BATCHES] = tracks == Py_False ? Py_None : find(buffers, names.num_batches_tracked);
    for (int i = 0; i < FIELDS; i++)
        if (!fields[i])
            return false;
    return tracks && PyBool_Check(tracks) && !find(state, names._is_replica);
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
    if (x->dims < 2 || x->dims > SYNCBN_MAX_DIMS)
        return false;
    return is_dense(x, false) ||
           ((x->dims == 4 || x->dims == 5) && is_dense(x, true) && contiguous_length(x) < 0);
}

/* Returns NULL with no exception if the call is not a usual one. */
static PyObject *run(struct node_call *call)
{
    PyObject **fields = call->fields;
    bool may_skip, is_observed, is_watched, has_graph;
    struct tensor x;
    if (!take_bool(PyObject_GetAttr(fields[LINK], names.run_skipping), &may_skip) || may_skip ||
        !take_bool(PyObject_GetAttr(fields[LINK], names.observer), &is_observed) || is_observed ||
        !find_watchers(&is_watched) || is_watched || !read_tensor(fields[X], true, &x) ||
        !x.object || !has_usual_strides(&x) ||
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

static PyObject *or_none_if_unusual(PyObject *y)
{
    if (!y && PyErr_Occurred() && PyErr_ExceptionMatches(bound.Unfit))
        PyErr_Clear();
    return y || PyErr_Occurred() ? y : share(Py_None);
}

PyObject *run_usual_call(PyObject *module, PyObject *object)
{
    struct node_call call = {.dispatch = Py_None};
    return or_none_if_unusual(read_call(object, call.fields) ? run(&call) : NULL);
}

PyObject *run_usual_layer(PyObject *module, PyObject *arguments)
{
    struct node_call call = {.dispatch = Py_None};
    PyObject *layer, **fields = call.fields, *y = NULL;
    if (!PyArg_UnpackTuple(arguments, "run_usual_layer", 5, 5, &layer, &fields[X],
                           &fields[RESIDUAL], &fields[ACTIVATION], &fields[MASK]))
        return NULL;
    OWNED state = PyObject_GetAttr(layer, names.__dict__);
    bool is_plain;
    if (state && take_bool(CALL(bound.has_no_properties, Py_TYPE(layer)), &is_plain) && is_plain &&
        find_attributes(state, fields)) {
        /* Another thread may change the layer while this one waits. */
        for (int i = 0; i < FIELDS; i++)
            Py_INCREF(fields[i]);
        y = run(&call);
        for (int i = 0; i < FIELDS; i++)
            Py_DECREF(fields[i]);
    }
    return or_none_if_unusual(y);
}
