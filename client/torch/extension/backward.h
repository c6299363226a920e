/* The layer's backward call. */
#pragma once

#include "client/torch/extension/bindings.h"

enum { KEPT_X, KEPT_GATE, KEPT_WEIGHT, KEPT_MASK, KEPT };

/* All borrowed. `other_grad_y` may be None. */
struct backward_call {
    PyObject *link, *grad_y, *other_grad_y, *kept[KEPT], *saved, *activation, *parameter_dtype;
    /* A node says which gradients it wants. An operator has a tensor or None for each, and without
     * `transforms` the first is for the coefficients. */
    PyObject *wanted, *const *grads;
    bool transforms;
    PyObject *convolution; /* NULL, or the arguments of a backward pass to run after the post */
};

/* Returns the wanted gradients and a None, or to an operator the convolution's results or None. */
PyObject *layer_backward(const struct backward_call *given);
