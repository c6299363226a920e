/* What the calls that fusion knows do to the pending norm. deferral.py describes a Handler. */
#pragma once

#include "client/torch/extension/fusion/pending.h"

/* `keywords` may be NULL. */
PyObject *run_handler(PyObject *handler, struct pass *pass, PyObject *function, PyObject *tuple,
                      PyObject *keywords);
