/* The base of deferral.py's Pass: all that rewritten code asks of it at each call and each value.
 * extension.pyi describes it. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *make_pass_class(void);

PyObject *pass_only_calls_forward(PyObject *self, PyObject *module);
