/* The layer's two calls. */
#pragma once

#include "client/torch/extension/bindings.h"

/* Of an Activation. The caller looks for an exception. */
static inline syncbn_activation code_of(PyObject *activation)
{
    PyObject *code = PyTuple_GetItem(activation, 0);
    return code ? (syncbn_activation)PyLong_AsLong(code) : SYNCBN_IDENTITY;
}

static inline bool is_a_relu(syncbn_activation code)
{
    return code >= SYNCBN_RELU && code <= SYNCBN_LEAKY_RELU;
}

/* What a Call holds, with its running statistics spread out. The inputs have gradients. */
enum { X, WEIGHT, BIAS, RESIDUAL, INPUTS };
enum { MEAN = INPUTS, VARIANCE, BATCHES, LINK, ACTIVATION, EPS, MOMENTUM, MASK, FIELDS };

/* Borrows the fields of a Call. */
bool read_call(PyObject *call, PyObject *fields[FIELDS]);

/* `earlier` and `coefficients` may be None. If not, the latter is filled, and takes the first
 * result's place. Forward returns y and the storage of a Saved. Backward returns the wanted
 * gradients of the inputs, and None for the anchor. */
PyObject *layer_forward(PyObject *const fields[FIELDS], bool wants_backward, PyObject *earlier,
                        PyObject *coefficients);
PyObject *layer_backward(PyObject *link, PyObject *grad_y, PyObject *kept, PyObject *saved,
                         PyObject *activation, PyObject *parameter_dtype, PyObject *wanted,
                         PyObject *coefficients);

/* This thread's innermost context from checkpoint.py, or None. */
PyObject *layer_get_checkpoint(PyObject *module, PyObject *nothing);
PyObject *layer_set_checkpoint(PyObject *module, PyObject *context);
