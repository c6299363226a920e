/* A short way from a module to its call. A module's own way to an attribute takes ten times as long
 * as looking where it usually is. */
#pragma once

#include "client/torch/extension/bindings.h"

/* extension.pyi gives the arguments and the result. */
PyObject *run_usual_layer(PyObject *module, PyObject *arguments);
PyObject *run_usual_call(PyObject *module, PyObject *object);
