/* The pending norm: it is deferred, takes additions, and runs with or without an activation. The
 * functions that return an object return what the model's call would, or else NotImplemented. */
#pragma once

#include "client/torch/extension/bindings.h"

// clang-format off
#define PASS_OBJECTS(F) \
    F(pending) F(normalize) F(layer) F(x) F(residual) F(reason) F(variables) F(calls) \
    F(unshared) F(copies)
// clang-format on

/* Each object is owned, or NULL.
 *
 * `pending` is the Deferred that stands for the norm's output, and the members up to `calls` are
 * set while it is. `reason` says why the norm has nothing to fuse with, in case it ends up so.
 * `variables` has a closure of each variable that has held it, and `calls` each frame that has
 * called it, with its instruction.
 *
 * `unshared` is the last norm's output, while one variable or operand has it and nothing has read
 * it. `copies` has what copy_of has made of each module's forward. */
struct pass {
    PyObject base;
#define DECLARE(name) PyObject *name;
    PASS_OBJECTS(DECLARE)
#undef DECLARE
    /* No fewer than the variables and operands that have the pending norm and will be read. */
    Py_ssize_t references;
    bool owns_residual;
};

static inline struct pass *pass_of(PyObject *self)
{
    return (struct pass *)self;
}

static inline bool is_pending(const struct pass *pass, PyObject *value)
{
    return value == pass->pending;
}

/* Replaces a norm that has run by its output. */
PyObject *pass_settle(PyObject *self, PyObject *value);

/* Nothing else is pending. It will run as normalize(layer, x, residual, activation). */
PyObject *defer(struct pass *pass, PyObject *normalize, PyObject *layer, PyObject *x);

/* Runs any pending norm as it stands. */
bool flush(struct pass *pass);

/* For what is about to make it do so. */
PyObject *decline(struct pass *pass, PyObject *reason);

/* A norm is pending. */
PyObject *take_addition(struct pass *pass, PyObject *left, PyObject *right, bool works_in_place);
PyObject *take_activation(struct pass *pass, PyObject *activation, bool works_in_place);
