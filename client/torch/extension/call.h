/* What a forward and a backward call of the library have in common. */
#pragma once

#include "client/torch/extension/checks.h"

struct call {
    PyObject *name;    /* owned; the bytes of layer.name */
    PyObject *storage; /* owned; of `saved`. It tells which forward call a backward one is for */
    double *saved;
    struct tensor x, mask;
    syncbn_layer layer;
    syncbn_batch batch;
    syncbn_fusion fusion;
};

/* As Saved in call.py: the statistics, the parameters, and the count of a mask. */
static inline int64_t length_of_saved(const struct call *call)
{
    return call->x.sizes[1] * 4 + (call->mask.object != NULL);
}

static inline syncbn_input as_input(const struct tensor *tensor)
{
    return (syncbn_input){tensor->data, tensor->strides};
}

static inline syncbn_output as_output(const struct tensor *tensor)
{
    return (syncbn_output){tensor->data, tensor->strides};
}

static inline bool make_like(PyObject *object, struct tensor *tensor)
{
    return take_new_tensor(CALL(bound.empty_like, object), tensor);
}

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

bool begin_call(struct call *call, PyObject *x, bool is_resolved, PyObject *const parameters[2],
                PyObject *activation);
bool add_mask(struct call *call, PyObject *mask);

/* The package itself has made the tensor, with the size and dtype that the library takes. */
bool add_coefficients(struct call *call, PyObject *coefficients);

/* Takes over `name`, a Name. */
bool take_name(struct call *call, PyObject *name);

/* For a call that has its mask already. The first takes over the storage of a Saved, which may be
 * NULL. The second borrows that or a tensor, which hooks may have changed. */
bool take_storage(struct call *call, PyObject *storage);
bool add_saved(struct call *call, PyObject *saved);

void end_call(struct call *call);
