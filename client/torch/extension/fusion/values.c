#include "client/torch/extension/fusion/values.h"

#include "client/torch/extension/fusion/attributes.h"
#include "client/torch/extension/fusion/pending.h"

PyObject *pass_keep(PyObject *self, PyObject *value)
{
    struct pass *pass = pass_of(self);
    pass->references += is_pending(pass, value);
    if (value == pass->unshared)
        Py_CLEAR(pass->unshared);
    return share(value);
}

PyObject *pass_drop(PyObject *self, PyObject *value)
{
    pass_of(self)->references -= is_pending(pass_of(self), value);
    return share(Py_None);
}

PyObject *pass_hold(PyObject *self, PyObject *reader)
{
    struct pass *pass = pass_of(self);
    return pass->pending && PyList_Append(pass->variables, reader) ? NULL : share(Py_None);
}

PyObject *pass_unwrap(PyObject *self, PyObject *value)
{
    struct pass *pass = pass_of(self);
    OWNED result = !is_pending(pass, value) || flush(pass) ? pass_settle(self, value) : NULL;
    return result ? pass_keep(self, result) : NULL;
}

PyObject *pass_real(PyObject *self, PyObject *value)
{
    return flush(pass_of(self)) ? pass_unwrap(self, value) : NULL;
}

PyObject *pass_plain(PyObject *self, PyObject *value)
{
    return is_a_scalar(value) ? share(value) : pass_real(self, value);
}

PyObject *pass_truth(PyObject *self, PyObject *value)
{
    bool is_true = false;
    if (pass_of(self)->pending && !is_always_true(value, &is_true))
        return NULL;
    return is_true ? share(value) : pass_plain(self, value);
}

PyObject *pass_get(PyObject *self, PyObject *arguments)
{
    PyObject *owner, *name;
    if (!PyArg_UnpackTuple(arguments, "get", 2, 2, &owner, &name))
        return NULL;
    PyObject *value = find_plain_attribute(owner, name);
    OWNED real = value || PyErr_Occurred() ? NULL : pass_real(self, owner);
    return real ? PyObject_GetAttr(real, name) : value;
}

PyObject *pass_method(PyObject *self, PyObject *arguments)
{
    PyObject *owner, *name;
    if (!PyArg_UnpackTuple(arguments, "method", 2, 2, &owner, &name))
        return NULL;
    return is_a(owner, bound.Deferred) || is_a(owner, bound.Tensor)
               ? CALL_METHOD(self, names.tensor_method, owner, name)
               : pass_get(self, arguments);
}

PyObject *pass_iterate(PyObject *self, PyObject *values)
{
    OWNED start = PyObject_GetAttr((PyObject *)Py_TYPE(values), names.__iter__);
    /* Python may iterate without it, or will say that it cannot. */
    if (!start)
        PyErr_Clear();
    int is_harmless = start ? PySequence_Contains(bound.harmless_iterators, start) : 0;
    return is_harmless < 0 ? NULL
           : is_harmless   ? share(values)
                           : CALL_METHOD(self, names.iterate_flushing, values);
}

PyObject *map_values(PyCFunction convert, PyObject *self, PyObject *values)
{
    const bool is_named = PyDict_Check(values);
    const Py_ssize_t count = is_named ? PyDict_Size(values) : PyTuple_Size(values);
    OWNED results = count < 0 ? NULL : is_named ? PyDict_New() : PyTuple_New(count);
    for (Py_ssize_t i = 0, place = 0; results && i < count; i++) {
        PyObject *name = NULL, *value = is_named ? NULL : PyTuple_GetItem(values, i);
        if (is_named)
            PyDict_Next(values, &place, &name, &value);
        OWNED result = convert(self, value);
        if (!result || (is_named ? PyDict_SetItem(results, name, result)
                                 : PyTuple_SetItem(results, i, share(result))))
            return NULL;
    }
    return share(results);
}

PyObject *pass_unwrap_all(PyObject *self, PyObject *values)
{
    return map_values(pass_unwrap, self, values);
}
