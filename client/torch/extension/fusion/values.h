/* What rewritten code asks of its Pass about a value, which may be a Deferred. extension.pyi
 * describes each. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *pass_keep(PyObject *self, PyObject *value);
PyObject *pass_drop(PyObject *self, PyObject *value);
PyObject *pass_hold(PyObject *self, PyObject *reader);
PyObject *pass_unwrap(PyObject *self, PyObject *value);
PyObject *pass_unwrap_all(PyObject *self, PyObject *values);
PyObject *pass_real(PyObject *self, PyObject *value);
PyObject *pass_plain(PyObject *self, PyObject *value);
PyObject *pass_truth(PyObject *self, PyObject *value);
PyObject *pass_get(PyObject *self, PyObject *arguments);
PyObject *pass_method(PyObject *self, PyObject *arguments);
PyObject *pass_iterate(PyObject *self, PyObject *values);

static inline bool is_a_scalar(PyObject *value)
{
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
}

/* Of a tuple or a dictionary. */
PyObject *map_values(PyCFunction convert, PyObject *self, PyObject *values);
