/* The layer's node in the autograd graph. extension.pyi gives the arguments and the results. */
#pragma once

#include "client/torch/extension/forward.h"

/* All borrowed. */
struct node_call {
    PyObject *fields[FIELDS];
    PyObject *dispatch,
        *object; /* unless it is None, dispatch(object) stands in for layer_forward */
    bool wants_backward;
};

/* Returns y, with its node. `anchor` may be NULL. */
PyObject *add_node(const struct node_call *call, PyObject *anchor);

/* Takes over a tuple, which may be NULL. */
PyObject *take_first(PyObject *tuple);

/* Whether something watches PyTorch's dispatcher, which must then not be gone round. */
bool find_watchers(bool *is_watched);
PyObject *node_is_watched(PyObject *module, PyObject *nothing);

PyObject *node_choose_kept(PyObject *module, PyObject *arguments);
PyObject *node_add(PyObject *module, PyObject *arguments);
PyObject *node_forward(PyObject *module, PyObject *arguments);

/* Makes the `apply` method of the node's class, which is what the engine calls. */
PyObject *node_make_apply(PyObject *module, PyObject *node_class);
