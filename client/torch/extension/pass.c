#include "client/torch/extension/pass.h"

/* A failure of the pending norm has come first, and so replaces the exception. */
static void finish_after_exception(PyObject *finish)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (take_nothing(CALL(finish, Py_None))) {
        PyErr_Restore(type, value, traceback);
        return;
    }
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
}

PyObject *run_pass(PyObject *module, PyObject *arguments, PyObject *keywords)
{
    PyObject *follow = PyTuple_GetItem(arguments, 0), *finish = PyTuple_GetItem(arguments, 1);
    PyObject *rest = finish ? PyTuple_GetSlice(arguments, 2, PY_SSIZE_T_MAX) : NULL;
    if (!rest)
        return NULL;
    PyObject *named = keywords ? PyDict_Copy(keywords) : PyDict_New();
    PyObject *step = named ? CALL(follow, rest, named) : NULL;
    PyObject *result = step ? PyObject_CallObject(step, NULL) : NULL;
    Py_DECREF(rest);
    Py_XDECREF(named);
    Py_XDECREF(step);
    if (!result && PyErr_ExceptionMatches(PyExc_Exception))
        finish_after_exception(finish);
    PyObject *finished = result ? CALL(finish, result) : NULL;
    Py_XDECREF(result);
    return finished;
}
