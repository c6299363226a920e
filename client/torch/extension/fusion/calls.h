/* The calls that rewritten code makes through its Pass. extension.pyi describes them. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *pass_call(PyObject *self, PyObject *all, PyObject *keywords);
PyObject *pass_follow(PyObject *self, PyObject *all, PyObject *keywords);
PyObject *pass_run(PyObject *self, PyObject *all, PyObject *keywords);

PyObject *pass_only_calls_forward(PyObject *self, PyObject *module);
