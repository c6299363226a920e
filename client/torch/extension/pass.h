/* The outermost call of a fused model. It is in C so that it has no frame, which a warning's
 * stacklevel would count. extension.pyi gives its arguments. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *run_pass(PyObject *module, PyObject *arguments, PyObject *keywords);
