/* The base of deferral.py's Pass: all that rewritten code asks of it at each call and each value.
 * extension.pyi describes it. Between two convolutions the interpreter's caches are cold, so each
 * Python function that ran here would cost a microsecond or two. */
#pragma once

#include "client/torch/extension/bindings.h"

PyObject *make_pass_class(void);
