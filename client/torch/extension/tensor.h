/* Reading what a tensor is. Nothing is kept from call to call, since a tensor can change in any
 * respect at the same address. */
#pragma once

#include "client/torch/extension/bindings.h"

/* After the values of syncbn_dtype. */
enum { OTHER_DTYPE = 0, INT64 = SYNCBN_BFLOAT16 + 1, BOOL };
/* Before the numbers of the GPUs. */
enum { OTHER_DEVICE = -2, HOST = -1 };

struct tensor {
    PyObject *object; /* borrowed; NULL for None, whose other fields mean nothing but `data` */
    void *data;
    int dtype, device;
    bool is_resolved; /* known not to be negated lazily, as an operator's tensors are */
    int dims;         /* it may be more than the arrays hold */
    int64_t sizes[SYNCBN_MAX_DIMS], strides[SYNCBN_MAX_DIMS];
};

/* Takes None, or a tensor whose memory is simply its values. Any other raises Unfit. */
bool read_tensor(PyObject *object, bool is_resolved, struct tensor *tensor);

/* The same as a question, which also says no to more dimensions than the library takes. The caller
 * looks for an exception, which is never Unfit. */
bool is_readable(PyObject *object, struct tensor *tensor);

/* Reads a tensor that has just been allocated. It takes over `object`, which may be NULL
 * from a call that has failed. The caller releases tensor->object, even after a failure. */
bool take_new_tensor(PyObject *object, struct tensor *tensor);

/* In shape, dtype and device. */
bool is_like(const struct tensor *x, const struct tensor *tensor);

int find_dtype(PyObject *dtype);

/* -1 unless the elements are in one row, in order. */
int64_t contiguous_length(const struct tensor *tensor);
