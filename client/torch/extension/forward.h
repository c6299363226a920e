/* The layer's forward call. */
#pragma once

#include "client/torch/extension/bindings.h"

/* What a Call holds, with its running statistics spread out. The inputs have gradients. */
enum { X, WEIGHT, BIAS, RESIDUAL, INPUTS };
enum { MEAN = INPUTS, VARIANCE, BATCHES, LINK, ACTIVATION, EPS, MOMENTUM, MASK, FIELDS };

/* Borrows the fields of a Call. */
bool read_call(PyObject *call, PyObject *fields[FIELDS]);

/* What an operator has allocated, all borrowed. */
struct places {
    PyObject *first;   /* y, or without `transforms` the coefficients */
    PyObject *saved;   /* in a checkpoint's second pass, it gets the storage of the first */
    PyObject *earlier; /* NULL, or the running statistics that the call's are filled from */
    bool transforms;
};

/* Returns None, or if `places` is NULL a new y and the storage of a Saved. */
PyObject *layer_forward(PyObject *const fields[FIELDS], bool wants_backward,
                        const struct places *places);

/* This thread's innermost context from checkpoint.py, or None. */
PyObject *layer_get_checkpoint(PyObject *module, PyObject *nothing);
PyObject *layer_set_checkpoint(PyObject *module, PyObject *context);

/* extension.pyi gives their arguments. */
PyObject *layer_evaluate(PyObject *module, PyObject *object);
PyObject *layer_recompute(PyObject *module, PyObject *arguments);
