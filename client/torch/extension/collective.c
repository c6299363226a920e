#include "client/torch/extension/collective.h"

/* Takes over `error`. */
static bool raise_error(PyObject *error)
{
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return false;
}

/* As `finally: function(argument)`, where NULL stands for no argument. */
static bool finally(bool succeeded, PyObject *function, PyObject *argument)
{
    if (succeeded)
        return take_nothing(CALL(function, argument));
    OWNED error = take_error();
    take_nothing(CALL(function, argument));
    return restore_error(error);
}

static syncbn_status call_without_gil(collective function, void *native, const void *arguments)
{
    PyThreadState *thread = PyEval_SaveThread();
    syncbn_status status = function(native, arguments);
    PyEval_RestoreThread(thread);
    return status;
}

static bool call_locked(PyObject *group, PyObject *caller, collective function,
                        const void *arguments)
{
    OWNED handle = PyObject_GetAttr(group, names.handle);
    void *native;
    if (!handle || !take_address(PyObject_GetAttr(handle, names.value), &native))
        return false;
    syncbn_status status = call_without_gil(function, native, arguments);
    return status == SYNCBN_OK ||
           raise_error(PyObject_CallMethod(caller, "failure", "i", (int)status));
}

bool call_group(PyObject *group, PyObject *caller, collective function, const void *arguments)
{
    OWNED lock = PyObject_GetAttr(group, names.lock);
    return lock && take_nothing(CALL(bound.acquire, lock)) &&
           finally(call_locked(group, caller, function, arguments), bound.release, lock);
}

/* The default stream cannot be captured. */
static bool note_capture(PyObject *group, void *stream)
{
    bool is_capturing = false;
    if (stream && !take_bool(PyObject_CallObject(bound.is_capturing, NULL), &is_capturing))
        return false;
    return !is_capturing || PyObject_SetAttr(group, names.was_captured, Py_True) == 0;
}

/* Returns what `restore_device` takes. */
static PyObject *select_device(int device)
{
    OWNED before = device == HOST ? share(Py_None) : call_with_int(bound.exchange_device, device);
    bool is_unchanged = before && before != Py_None && PyLong_AsLongLong(before) == device;
    return share(is_unchanged ? Py_None : before);
}

static bool restore_device(bool succeeded, PyObject *before)
{
    return before == Py_None ? succeeded : finally(succeeded, bound.restore_device, before);
}

static bool call_on_gpu(PyObject *group, PyObject *link, int device, void *stream,
                        collective function, const void *arguments)
{
    bool is_watched;
    if (!take_bool(PyObject_GetAttr(group, names.is_on_gpu), &is_watched) ||
        (!is_watched && !take_nothing(CALL_METHOD(link, names.watch_gpu))))
        return false;
    OWNED before = select_device(device);
    return before &&
           restore_device(
               call_group(group, link, function, arguments) && note_capture(group, stream), before);
}

bool call_alone(int device, collective function, const void *arguments)
{
    OWNED before = select_device(device);
    return before && restore_device(!call_without_gil(function, NULL, arguments) ||
                                        PyErr_Format(bound.Unfit, "the library has refused it"),
                                    before);
}

bool call_layer(PyObject *link, const char *direction, int device, void *stream,
                collective function, const void *arguments)
{
    bool is_profiled;
    if (!take_bool(read_global(bound.profiler, names._is_profiler_enabled), &is_profiled))
        return false;
    OWNED close_range =
        is_profiled ? PyObject_CallMethod(link, "open_range", "s", direction) : NULL;
    OWNED group = !is_profiled || close_range ? PyObject_GetAttr(link, names.group) : NULL;
    bool done =
        group && (device == HOST ? call_group(group, link, function, arguments)
                                 : call_on_gpu(group, link, device, stream, function, arguments));
    return close_range ? finally(done, close_range, NULL) : done;
}

bool refuse(PyObject *link)
{
    if (PyErr_ExceptionMatches(bound.Unfit) || !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    OWNED error = take_error();
    return raise_error(CALL_METHOD(link, names.refusal, error));
}
