/* The Python module: every call of the library that takes a layer's tensors. */
#include "client/torch/extension/checks.h"
#include "client/torch/extension/collective.h"
#include "client/torch/extension/forward.h"
#include "client/torch/extension/fusion/calls.h"
#include "client/torch/extension/fusion/pass.h"
#include "client/torch/extension/link.h"
#include "client/torch/extension/node.h"
#include "client/torch/extension/operators.h"
#include "client/torch/extension/usual_layer.h"

static PyObject *address_of(PyObject *module, PyObject *object)
{
    struct tensor tensor;
    return read_tensor(object, false, &tensor) ? PyLong_FromVoidPtr(tensor.data) : NULL;
}

static PyObject *forward(PyObject *module, PyObject *arguments)
{
    PyObject *call, *fields[FIELDS];
    int wants_backward;
    return PyArg_ParseTuple(arguments, "Op", &call, &wants_backward) && read_call(call, fields)
               ? layer_forward(fields, wants_backward, NULL)
               : NULL;
}

struct layers {
    syncbn_layer *each;
    size_t count;
};

static bool read_statistics(PyObject *entry, syncbn_layer *layer)
{
    PyObject *name, *running[3];
    struct tensor mean;
    if (!PyArg_ParseTuple(entry, "S(OOO)", &name, &running[0], &running[1], &running[2]) ||
        !read_tensor(running[0], false, &mean))
        return false;
    const struct tensor x = {.device = HOST,
                             .sizes[1] = mean.object ? contiguous_length(&mean) : 0};
    *layer =
        (syncbn_layer){.name = PyBytes_AsString(name), .channels = x.sizes[1], .training = true};
    return read_running(&x, running, layer);
}

static syncbn_status run_sit_out(syncbn_group *group, const void *arguments)
{
    const struct layers *layers = arguments;
    return bound.sit_out(group, layers->each, layers->count, SYNCBN_HOST);
}

static PyObject *sit_out(PyObject *module, PyObject *arguments)
{
    PyObject *group, *entries;
    if (!PyArg_ParseTuple(arguments, "OO!", &group, &PyTuple_Type, &entries))
        return NULL;
    struct layers layers = {.count = PyTuple_Size(entries)};
    layers.each = PyMem_Malloc(layers.count * sizeof *layers.each);
    if (!layers.each)
        return PyErr_NoMemory();
    bool done = true;
    for (size_t i = 0; done && i < layers.count; i++)
        done = read_statistics(PyTuple_GetItem(entries, (Py_ssize_t)i), &layers.each[i]);
    done = done && call_group(group, group, run_sit_out, &layers);
    PyMem_Free(layers.each);
    return done ? share(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    WITH_KEYWORDS("bind", bind_objects),
    {"address_of", address_of, METH_O, NULL},
    {"is_connected", link_is_connected, METH_O, NULL},
    {"is_current", session_is_current, METH_O, NULL},
    {"forward", forward, METH_VARARGS, NULL},
    {"evaluate", layer_evaluate, METH_O, NULL},
    {"recompute", layer_recompute, METH_VARARGS, NULL},
    {"forward_operator", operator_forward, METH_O, NULL},
    {"backward_operator", operator_backward, METH_O, NULL},
    {"get_checkpoint", layer_get_checkpoint, METH_NOARGS, NULL},
    {"set_checkpoint", layer_set_checkpoint, METH_O, NULL},
    {"sit_out", sit_out, METH_VARARGS, NULL},
    {"is_watched", node_is_watched, METH_NOARGS, NULL},
    {"choose_kept", node_choose_kept, METH_VARARGS, NULL},
    {"add_node", node_add, METH_VARARGS, NULL},
    {"run_usual_layer", run_usual_layer, METH_VARARGS, NULL},
    {"run_usual_call", run_usual_call, METH_VARARGS, NULL},
    {"only_calls_forward", pass_only_calls_forward, METH_O, NULL},
    {"node_forward", node_forward, METH_VARARGS, NULL},
    {"make_apply", node_make_apply, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "extension", .m_size = -1,
                                 .m_methods = functions};

/* Python 3.8's headers leave the visibility out. */
__attribute__((visibility("default"))) PyMODINIT_FUNC PyInit_extension(void);

PyMODINIT_FUNC PyInit_extension(void)
{
    OWNED module = intern_names() ? PyModule_Create(&definition) : NULL;
    OWNED pass = module ? make_pass_class() : NULL;
    return pass && PyObject_SetAttrString(module, "Pass", pass) == 0 ? share(module) : NULL;
}
