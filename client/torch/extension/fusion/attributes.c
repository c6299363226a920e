#include "client/torch/extension/fusion/attributes.h"

/* What the class of `owner` has under that name, leaving out `object`, which observes nothing. The
 * caller looks for an exception. */
static PyObject *find_member(PyObject *owner, PyObject *name)
{
    OWNED bases = PyObject_GetAttr((PyObject *)Py_TYPE(owner), names.__mro__);
    for (Py_ssize_t i = 0, count = bases ? PyTuple_Size(bases) - 1 : 0; i < count; i++) {
        OWNED members = PyObject_GetAttr(PyTuple_GetItem(bases, i), names.__dict__);
        int has = members ? PySequence_Contains(members, name) : -1;
        if (has)
            return has > 0 ? PyObject_GetItem(members, name) : NULL;
    }
    return NULL;
}

static bool has_method(PyObject *module, PyObject *name, PyObject *expected)
{
    OWNED method = PyObject_GetAttr((PyObject *)Py_TYPE(module), name);
    return method == expected;
}

/* Returns whether the search is plain. The caller looks for an exception. */
static bool search_module(PyObject *module, PyObject *name, PyObject **value)
{
    if (!has_method(module, names.__getattribute__, bound.object_getattribute))
        return false;
    OWNED member = find_member(module, name);
    if (member && !is_a(member, bound.FunctionType) &&
        PyObject_HasAttr((PyObject *)Py_TYPE(member), names.__get__))
        return false;
    if (member) {
        *value = PyObject_GetAttr(module, name);
        return true;
    }
    OWNED state = PyErr_Occurred() ? NULL : PyObject_GetAttr(module, names.__dict__);
    *value = share(find_item(state, name));
    if (*value || !state || !has_method(module, names.__getattr__, bound.module_getattr))
        return *value != NULL;
    PyObject *const tables[] = {names._parameters, names._buffers, names._modules, NULL};
    for (int i = 0; tables[i] && !*value; i++) {
        PyObject *table = find_item(state, tables[i]);
        if (table && !PyDict_CheckExact(table) && !is_a(table, bound.OrderedDict))
            return false;
        *value = share(find_item(table, name));
    }
    return true;
}

PyObject *find_plain_attribute(PyObject *owner, PyObject *name)
{
    PyObject *value = NULL;
    if (PyModule_CheckExact(owner))
        value = share(find_item(PyModule_GetDict(owner), name));
    else if (is_a_module(owner))
        search_module(owner, name, &value);
    return value;
}

bool has_plain_attribute(PyObject *owner, PyObject *name)
{
    OWNED value = NULL;
    return PyUnicode_CheckExact(name) && is_a_module(owner) && search_module(owner, name, &value) &&
           !PyErr_Occurred();
}

bool is_always_true(PyObject *value, bool *answer)
{
    *answer = is_a_module(value) && !take_nothing(find_member(value, names.__len__)) &&
              !PyErr_Occurred() && !take_nothing(find_member(value, names.__bool__));
    return !PyErr_Occurred();
}
