/* Making a collective call of the library for a Python thread. */
#pragma once

#include "client/torch/extension/tensor.h"

/* It runs without the GIL. */
typedef syncbn_status (*collective)(syncbn_group *group, const void *arguments);

/* With the lock of `group`, a Group. `caller`, a Link or that Group, explains a failure. */
bool call_group(PyObject *group, PyObject *caller, collective function, const void *arguments);

/* For a link that is connected, on the device of a struct tensor. A profiler sees `direction`. */
bool call_layer(PyObject *link, const char *direction, int device, void *stream,
                collective function, const void *arguments);

/* With no group. Any failure raises Unfit. */
bool call_alone(int device, collective function, const void *arguments);

/* For a call that failed before the group heard of it. Unless the exception is Unfit, the other
 * ranks fail too. Always false. */
bool refuse(PyObject *link);
