/* The handlers of the calls that most models make. extension.pyi gives their arguments. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *handle_layer(PyObject *module, PyObject *arguments);
PyObject *handle_activation(PyObject *module, PyObject *arguments);
PyObject *handle_addition(PyObject *module, PyObject *arguments);
