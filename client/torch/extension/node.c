#include "client/torch/extension/node.h"

#include "client/torch/extension/backward.h"
#include "client/torch/extension/call.h"

static bool ask(PyObject *question, bool *answer)
{
    return take_bool(PyObject_CallObject(question, NULL), answer);
}

/* Those of a backward pass. A tracer would have seen the forward pass too, and torch.func gives it
 * a gradient that has no memory. */
static bool find_modes(bool *is_watched)
{
    int64_t dual_level;
    if (!take_int(read_global(bound.forward_ad, names._current_level), &dual_level))
        return false;
    *is_watched = dual_level >= 0;
    return (*is_watched || ask(bound.dispatch_modes, is_watched)) &&
           (*is_watched || (ask(bound.function_modes, is_watched) &&
                            (!*is_watched || ask(bound.traces_before_dispatch, is_watched))));
}

bool find_watchers(bool *is_watched)
{
    return find_modes(is_watched) && (*is_watched || ask(bound.is_tracing, is_watched)) &&
           (*is_watched || ask(bound.has_transforms, is_watched));
}

PyObject *node_is_watched(PyObject *module, PyObject *nothing)
{
    bool is_watched;
    return find_watchers(&is_watched) ? PyBool_FromLong(is_watched) : NULL;
}

/* What backward needs: x, the gate, weight and the mask. It works out the activation's input again,
 * unless that would keep the residual where y will do, which the next layer keeps anyway. */
static PyObject *choose_kept(PyObject *const fields[FIELDS], PyObject *y)
{
    syncbn_activation code = code_of(fields[ACTIVATION]);
    if (PyErr_Occurred())
        return NULL;
    PyObject *gate = fields[RESIDUAL];
    if (code == SYNCBN_IDENTITY)
        gate = Py_None;
    else if (gate != Py_None && is_a_relu(code))
        gate = y;
    return PyTuple_Pack(4, fields[X], gate, fields[WEIGHT], fields[MASK]);
}

PyObject *node_choose_kept(PyObject *module, PyObject *arguments)
{
    PyObject *fields[FIELDS], *y;
    return PyArg_UnpackTuple(arguments, "choose_kept", 6, 6, &fields[ACTIVATION], &fields[X],
                             &fields[WEIGHT], &fields[RESIDUAL], &fields[MASK], &y)
               ? choose_kept(fields, y)
               : NULL;
}

static PyObject *parameter_dtype(PyObject *const inputs[INPUTS])
{
    int typed = inputs[WEIGHT] != Py_None ? WEIGHT : inputs[BIAS] != Py_None ? BIAS : X;
    return PyObject_GetAttr(inputs[typed], names.dtype);
}

PyObject *take_first(PyObject *tuple)
{
    OWNED taken = tuple;
    return taken ? share(PyTuple_GetItem(taken, 0)) : NULL;
}

/* A node's attribute `notes`. Second derivatives need the bias's place in the graph, but not its
 * values, which may change as they may under plain batch norm. */
enum {
    NOTED_LINK,
    NOTED_SAVED,
    NOTED_ACTIVATION,
    NOTED_EPS,
    NOTED_BIAS,
    NOTED_DTYPE,
    NOTED_IS_DIRECT,
    NOTES
};

static bool keep(PyObject *node, const struct node_call *call, PyObject *results)
{
    PyObject *y_and_saved[2], *const *fields = call->fields;
    OWNED kept = unpack(results, y_and_saved, 2) ? choose_kept(fields, y_and_saved[0]) : NULL;
    OWNED save = kept ? PyObject_GetAttr(node, names.save_for_backward) : NULL;
    OWNED dtype =
        save && take_nothing(PyObject_CallObject(save, kept)) ? parameter_dtype(fields) : NULL;
    OWNED notes =
        dtype ? PyTuple_Pack(NOTES, fields[LINK], y_and_saved[1], fields[ACTIVATION], fields[EPS],
                             fields[BIAS], dtype, as_bool(call->dispatch == Py_None))
              : NULL;
    return notes && PyObject_SetAttr(node, names.notes, notes) == 0;
}

/* It goes round autograd, which takes longer over an argument that is no tensor than over one that
 * is. */
static _Thread_local const struct node_call *current_call;

PyObject *node_forward(PyObject *module, PyObject *arguments)
{
    const struct node_call *call = current_call;
    if (!call)
        return PyErr_Format(PyExc_RuntimeError, "only the layer may apply its autograd function");
    PyObject *node = PyTuple_GetItem(arguments, 0);
    if (!node)
        return NULL;
    PyObject *results = call->dispatch == Py_None
                            ? layer_forward(call->fields, call->wants_backward, NULL)
                            : CALL(call->dispatch, call->object, as_bool(call->wants_backward));
    if (results && !keep(node, call, results))
        Py_CLEAR(results);
    return take_first(results);
}

PyObject *add_node(const struct node_call *call, PyObject *anchor)
{
    PyObject *const *inputs = call->fields;
    PyObject *residual = inputs[RESIDUAL] == Py_None && !anchor ? NULL : inputs[RESIDUAL];
    const struct node_call *outer = current_call;
    current_call = call;
    PyObject *y = CALL(bound.apply, inputs[X], inputs[WEIGHT], inputs[BIAS], residual, anchor);
    current_call = outer;
    return y;
}

PyObject *node_add(PyObject *module, PyObject *arguments)
{
    struct node_call call;
    PyObject *anchor;
    int wants_backward;
    if (!PyArg_ParseTuple(arguments, "OOpO", &call.object, &call.dispatch, &wants_backward,
                          &anchor) ||
        !read_call(call.object, call.fields))
        return NULL;
    call.wants_backward = wants_backward;
    return add_node(&call, anchor == Py_None ? NULL : anchor);
}

static bool may_go_directly(PyObject *node, PyObject *const notes[NOTES], PyObject *wanted,
                            bool *may)
{
    bool has_graph, is_watched;
    if (!ask(bound.is_grad_enabled, &has_graph) || !find_modes(&is_watched))
        return false;
    *may = notes[NOTED_IS_DIRECT] == Py_True && !has_graph && !is_watched;
    if (!*may || PySequence_Size(wanted) <= RESIDUAL)
        return true;
    return ask(bound.runs_every_node, may) &&
           (*may || take_bool(CALL(bound.needs_the_norm, node), may));
}

/* `tensors` can be unpacked only once, where a checkpoint has saved them. */
static PyObject *differentiate(PyObject *node, PyObject *grad_y, PyObject *const notes[NOTES],
                               PyObject *tensors)
{
    bool is_direct;
    OWNED wanted = PyObject_GetAttr(node, names.needs_input_grad);
    PyObject *grads = NULL;
    struct backward_call call = {.link = notes[NOTED_LINK],
                                 .grad_y = grad_y,
                                 .other_grad_y = Py_None,
                                 .saved = notes[NOTED_SAVED],
                                 .activation = notes[NOTED_ACTIVATION],
                                 .parameter_dtype = notes[NOTED_DTYPE],
                                 .wanted = wanted};
    if (wanted && unpack(tensors, call.kept, KEPT) &&
        may_go_directly(node, notes, wanted, &is_direct) && is_direct)
        grads = layer_backward(&call);
    if (grads || (PyErr_Occurred() && !PyErr_ExceptionMatches(bound.Unfit)))
        return grads;
    PyErr_Clear();
    return CALL(bound.dispatch_backward, node, grad_y, tensors);
}

static PyObject *apply(PyObject *node, PyObject *grad_y)
{
    PyObject *notes[NOTES];
    OWNED tuple = PyObject_GetAttr(node, names.notes);
    OWNED tensors =
        tuple && unpack(tuple, notes, NOTES) ? PyObject_GetAttr(node, names.saved_tensors) : NULL;
    return tensors ? differentiate(node, grad_y, notes, tensors) : NULL;
}

PyObject *node_make_apply(PyObject *module, PyObject *node_class)
{
    static PyMethodDef method = {"apply", apply, METH_O, NULL};
    if (!PyType_Check(node_class))
        return PyErr_Format(PyExc_TypeError, "expected a class");
    return PyDescr_NewMethod((PyTypeObject *)node_class, &method);
}
