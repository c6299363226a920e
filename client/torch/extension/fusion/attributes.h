/* What can be learnt about a module without running any of the user's code, which could observe the
 * pending norm. */
#pragma once

#include "client/torch/extension/bindings.h"

/* Of an nn.Module or a Python module. It returns NULL with no exception if the attribute is
 * missing, or if looking for it could run such code, as a property does. It finds a child several
 * times as fast as Python, which first makes an AttributeError. */
PyObject *find_plain_attribute(PyObject *owner, PyObject *name);

/* Whether it is an nn.Module that has no say in its own truth. */
bool is_always_true(PyObject *value, bool *answer);

/* Whether looking for it runs no such code, even if it is missing. The caller looks for an
 * exception. */
bool has_plain_attribute(PyObject *owner, PyObject *name);
