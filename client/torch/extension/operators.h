/* The kernels of the registered operators. Inductor's generated code calls them directly.
 * extension.pyi gives their arguments and results. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *operator_forward(PyObject *module, PyObject *fallback);
PyObject *operator_backward(PyObject *module, PyObject *fallback);
