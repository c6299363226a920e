/* What the library cannot see for itself: whether the tensors of a call fit each other. These raise
 * Unfit, and the dispatcher may then have a way. */
#pragma once

#include "client/torch/extension/tensor.h"

bool read_input(PyObject *object, bool is_resolved, struct tensor *x);

/* None, or a tensor of the shape, dtype and device of x. */
bool read_like(const struct tensor *x, const char *role, PyObject *object, struct tensor *tensor);
bool read_mask(const struct tensor *x, PyObject *object, struct tensor *mask);

/* weight and bias. Each may be None. */
bool read_parameters(const struct tensor *x, PyObject *const objects[2], syncbn_layer *layer);

/* running_mean, running_var and num_batches_tracked. Each may be None. */
bool read_running(const struct tensor *x, PyObject *const objects[3], syncbn_layer *layer);
