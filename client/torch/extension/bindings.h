/* What the extension uses of PyTorch, the package and the library. It reaches PyTorch only through
 * Python's stable ABI, so one binary serves every release of both.
 *
 * Throughout the extension, a function that returns false or NULL has set an exception. */
#pragma once

#define Py_LIMITED_API 0x03080000
#include <Python.h>

#include "client/torch/extension/dlpack.h"

#include <syncbn/syncbn.h>

/* _native/extension.py says what these are, and other modules those from `apply`. Those from
 * `Deferred` are bound when fusion is loaded. */
// clang-format off
#define BOUND_OBJECTS(F) \
    F(Tensor) F(Parameter) F(dtypes) F(empty_like) F(empty_vector) F(get_num_threads) \
    F(data_ptr) F(is_neg) F(stride) F(get_device) F(copy_) \
    F(new_storage) F(storage_data_ptr) F(deque_append) F(acquire) F(release) \
    F(current_stream) F(exchange_device) F(restore_device) F(is_capturing) F(profiler) \
    F(BadInput) F(Unfit) F(describe) F(has_no_properties) F(is_grad_enabled) \
    F(forward_ad) F(dispatch_modes) F(function_modes) F(is_tracing) F(has_transforms) \
    F(traces_before_dispatch) F(apply) F(runs_every_node) F(needs_the_norm) F(dispatch_backward) \
    F(find_link) F(links_by_token) F(default_group) \
    F(announcements) F(convolution_backward) F(blocks) F(is_local) F(note_call) \
    F(Deferred) F(norms) F(uses) F(followed) F(FunctionType) F(MethodType) F(OrderedDict) \
    F(Module) F(ModuleCall) F(outer_call) F(inner_call) F(own_hooks) F(modules) F(global_hooks) \
    F(name_of_function) F(object_getattribute) F(module_getattr) F(run_layer) F(identity) \
    F(observer_checks) F(harmless_iterators) F(saves_nothing_new) F(is_layout_kept) \
    F(add_to_traceback) F(nothing_follows) F(used_again) F(hooked) F(wrapped)

/* Interned, for looking up attributes. */
#define NAMES(F) \
    F(shape) F(dtype) F(device) F(untyped_storage) F(set_) \
    F(is_cpu) F(is_cuda) F(_is_profiler_enabled) F(_current_level) \
    F(group) F(name) F(encoded) F(pending) F(name_for_backward) F(recall) F(record) \
    F(run_skipping) F(observer) F(refusal) F(watch_gpu) \
    F(session) F(connect) F(has_expired) F(formed_in) \
    F(lock) F(handle) F(value) F(was_captured) F(is_on_gpu) \
    F(requires_grad) F(save_for_backward) F(saved_tensors) F(needs_input_grad) F(notes) \
    F(__dict__) F(_parameters) F(_buffers) F(_syncbn) F(_is_replica) F(track_running_stats) \
    F(running_mean) F(running_var) F(num_batches_tracked) \
    F(x) F(weight) F(bias) F(residual) F(running) F(link) F(activation) F(eps) F(momentum) F(mask) \
    F(training) F(are_used) F(_check_input_dim) F(_syncbn_channel_last) F(_syncbn_activation) \
    F(fuses) F(is_converted) F(is_wrapped) F(fusion) F(expected) \
    F(layer) F(activation_module) F(identity) F(addition) F(look_up) \
    F(tensor_method) F(iterate_flushing) F(__iter__) \
    F(y) F(copy_of) F(forward) F(__call__) F(_call_impl) F(_modules) \
    F(__mro__) F(__getattr__) F(__getattribute__) F(__get__) F(__len__) F(__bool__) \
    F(self) F(__self__) F(__code__) F(co_freevars) F(f_lasti) F(__closure__) F(cell_contents)
// clang-format on

#define DECLARE(name) PyObject *name;
extern struct bound {
    BOUND_OBJECTS(DECLARE)
    __typeof__(syncbn_forward_fused) *forward;
    __typeof__(syncbn_recompute) *recompute;
    __typeof__(syncbn_backward_fused) *backward;
    __typeof__(syncbn_backward_post) *backward_post;
    __typeof__(syncbn_backward_wait) *backward_wait;
    __typeof__(syncbn_sit_out) *sit_out;
    __typeof__((syncbn_batch){0}.run_on_threads) run_on_threads;
    dlpack_describe dlpack; /* NULL if PyTorch has none */
} bound;
extern struct names {
    NAMES(DECLARE)
} names;
#undef DECLARE

bool intern_names(void);

/* Takes some members of `bound` as keywords. All are set before the layer's first call. */
PyObject *bind_objects(PyObject *module, PyObject *nothing, PyObject *objects);

#define CALL(...) PyObject_CallFunctionObjArgs(__VA_ARGS__, NULL)
#define CALL_METHOD(...) PyObject_CallMethodObjArgs(__VA_ARGS__, NULL)

#define WITH_KEYWORDS(name, function)                                                              \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS, NULL          \
    }

static inline void release(PyObject **variable)
{
    Py_XDECREF(*variable);
}

/* Declares one variable that holds a reference, or NULL, until the end of its block. */
#define OWNED __attribute__((cleanup(release))) PyObject *

/* A further reference, or NULL. */
static inline PyObject *share(PyObject *object)
{
    Py_XINCREF(object);
    return object;
}

/* Makes a variable that holds a reference, or NULL, hold one to `object`. */
static inline void replace(PyObject **variable, PyObject *object)
{
    PyObject *old = *variable;
    *variable = share(object);
    Py_XDECREF(old);
}

/* Clears the exception that is set, and returns it. NULL if there is none. */
PyObject *take_error(void);

/* Sets it again. Always false. */
bool restore_error(PyObject *error);

static inline PyObject *call_with_int(PyObject *function, int64_t value)
{
    OWNED number = PyLong_FromLongLong(value);
    return number ? CALL(function, number) : NULL;
}

/* A variable of a module, from its dictionary, which takes half the time. */
static inline PyObject *read_global(PyObject *globals, PyObject *name)
{
    PyObject *value = share(PyDict_GetItem(globals, name));
    return value ? value : PyErr_Format(PyExc_AttributeError, "PyTorch has no %U", name);
}

/* Borrows the items of a tuple that must have `count`. */
static inline bool unpack(PyObject *tuple, PyObject **items, int count)
{
    if (PyTuple_Size(tuple) != count) {
        PyErr_Format(PyExc_TypeError, "expected a tuple of %d items", count);
        return false;
    }
    for (int i = 0; i < count; i++)
        items[i] = PyTuple_GetItem(tuple, i);
    return true;
}

/* These take over `result`, which may be NULL from a call that has failed. */

static inline bool take_nothing(PyObject *result)
{
    Py_XDECREF(result);
    return result != NULL;
}

static inline bool take_bool(PyObject *result, bool *value)
{
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    *value = truth > 0;
    return truth >= 0;
}

static inline bool take_int(PyObject *result, int64_t *value)
{
    *value = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return *value != -1 || !PyErr_Occurred();
}

/* ctypes gives None for NULL. */
static inline bool take_address(PyObject *result, void **address)
{
    *address = result && result != Py_None ? PyLong_AsVoidPtr(result) : NULL;
    Py_XDECREF(result);
    return *address || !PyErr_Occurred();
}

static inline PyObject *or_none(PyObject *object)
{
    return object ? object : Py_None;
}

static inline PyObject *as_bool(bool value)
{
    return value ? Py_True : Py_False;
}

static inline bool is_a(PyObject *value, PyObject *type)
{
    return (PyObject *)Py_TYPE(value) == type;
}

static inline bool is_a_module(PyObject *value)
{
    return PyObject_TypeCheck(value, (PyTypeObject *)bound.Module);
}

/* Borrowed. It sets no exception, and `dictionary` may be NULL. */
static inline PyObject *find_item(PyObject *dictionary, PyObject *key)
{
    return dictionary ? PyDict_GetItem(dictionary, key) : NULL;
}

/* Whether an attribute is true, and whether it is false. Both say no after an exception, for which
 * the caller looks. */

static inline bool is_set(PyObject *object, PyObject *name)
{
    bool value;
    return take_bool(PyObject_GetAttr(object, name), &value) && value;
}

static inline bool is_unset(PyObject *object, PyObject *name)
{
    bool value;
    return take_bool(PyObject_GetAttr(object, name), &value) && !value;
}
