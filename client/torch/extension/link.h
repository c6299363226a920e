/* Finding a layer's link, and whether it is connected. extension.pyi gives the arguments. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *link_is_connected(PyObject *module, PyObject *link);
PyObject *session_is_current(PyObject *module, PyObject *session);

/* For an operator. It connects the link if need be. */
PyObject *find_connected_link(PyObject *key, PyObject *token);
