/* The layer's backward call. */
#pragma once

#include "client/torch/extension/bindings.h"

enum { KEPT_X, KEPT_GATE, KEPT_WEIGHT, KEPT_MASK, KEPT };

/* All borrowed. `other_grad_y` and `coefficients` may be None. */
struct backward_call {
    PyObject *link, *grad_y, *other_grad_y, *kept[KEPT], *saved, *activation, *parameter_dtype;
    PyObject *wanted;
    PyObject *coefficients; /* is filled, and takes the place of the gradient of x */
    PyObject *convolution;  /* NULL, or the arguments of a backward pass to run after the post */
    bool may_return_grad_y; /* as the residual's gradient, which an operator may not */
};

/* Returns the wanted gradients of the inputs, and then the convolution's results or None. */
PyObject *layer_backward(const struct backward_call *given);
