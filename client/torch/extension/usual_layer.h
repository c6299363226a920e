/* A short way from a module to its call. A module's own way to an attribute takes ten times as long
 * as looking where it usually is. */
#pragma once

#include "client/torch/extension/bindings.h"

/* Whether the route would choose `synchronized` for a call in training. The caller looks for an
 * exception. */
bool exchanges_directly(PyObject *layer, PyObject *link);

/* Returns y, or None after doing nothing if the call is not a usual one. */
PyObject *run_if_usual(PyObject *layer, PyObject *x, PyObject *residual, PyObject *activation,
                       PyObject *mask);

/* extension.pyi gives the arguments and the result. */
PyObject *run_usual_layer(PyObject *module, PyObject *arguments);
PyObject *run_usual_call(PyObject *module, PyObject *arguments);
