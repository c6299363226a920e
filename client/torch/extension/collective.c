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
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    take_nothing(CALL(function, argument));
    PyErr_Restore(type, value, traceback);
    return false;
}

static bool call_locked(PyObject *group, PyObject *caller, collective function,
                        const void *arguments)
{
    PyObject *handle = PyObject_GetAttr(group, names.handle);
    void *native;
    bool found = handle && take_address(PyObject_GetAttr(handle, names.value), &native);
    Py_XDECREF(handle);
    if (!found)
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    syncbn_status status = function(native, arguments);
    PyEval_RestoreThread(thread);
    return status == SYNCBN_OK ||
           raise_error(PyObject_CallMethod(caller, "failure", "i", (int)status));
}

bool call_group(PyObject *group, PyObject *caller, collective function, const void *arguments)
{
    PyObject *lock = PyObject_GetAttr(group, names.lock);
    bool done = lock && take_nothing(CALL(bound.acquire, lock)) &&
                finally(call_locked(group, caller, function, arguments), bound.release, lock);
    Py_XDECREF(lock);
    return done;
}

/* The default stream cannot be captured. */
static bool note_capture(PyObject *group, void *stream)
{
    bool is_capturing = false;
    if (stream && !take_bool(PyObject_CallObject(bound.is_capturing, NULL), &is_capturing))
        return false;
    return !is_capturing || PyObject_SetAttr(group, names.was_captured, Py_True) == 0;
}

static bool call_on_gpu(PyObject *group, PyObject *link, int device, void *stream,
                        collective function, const void *arguments)
{
    bool is_watched;
    if (!take_bool(PyObject_GetAttr(group, names.is_on_gpu), &is_watched) ||
        (!is_watched && !take_nothing(CALL_METHOD(link, names.watch_gpu))))
        return false;
    PyObject *before = call_with_int(bound.exchange_device, device);
    if (!before)
        return false;
    bool has_changed = PyLong_AsLongLong(before) != device;
    bool done = call_group(group, link, function, arguments) && note_capture(group, stream);
    if (has_changed)
        done = finally(done, bound.restore_device, before);
    Py_DECREF(before);
    return done;
}

bool call_layer(PyObject *link, const char *direction, int device, void *stream,
                collective function, const void *arguments)
{
    bool is_profiled;
    if (!take_bool(read_global(bound.profiler, names._is_profiler_enabled), &is_profiled))
        return false;
    PyObject *close_range = NULL;
    if (is_profiled) {
        close_range = PyObject_CallMethod(link, "open_range", "s", direction);
        if (!close_range)
            return false;
    }
    PyObject *group = PyObject_GetAttr(link, names.group);
    bool done =
        group && (device == HOST ? call_group(group, link, function, arguments)
                                 : call_on_gpu(group, link, device, stream, function, arguments));
    if (close_range)
        done = finally(done, close_range, NULL);
    Py_XDECREF(close_range);
    Py_XDECREF(group);
    return done;
}

bool refuse(PyObject *link)
{
    if (PyErr_ExceptionMatches(bound.Unfit) || !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    raise_error(CALL_METHOD(link, names.refusal, error));
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return false;
}
