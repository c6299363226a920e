#include "client/torch/extension/fusion/pass.h"

#include "client/torch/extension/fusion/calls.h"
#include "client/torch/extension/fusion/pending.h"
#include "client/torch/extension/fusion/values.h"

#include <structmember.h>

static PyObject *defer_method(PyObject *self, PyObject *arguments)
{
    PyObject *normalize, *layer, *x;
    return PyArg_UnpackTuple(arguments, "defer", 3, 3, &normalize, &layer, &x)
               ? defer(pass_of(self), normalize, layer, x)
               : NULL;
}

static PyObject *flush_method(PyObject *self, PyObject *nothing)
{
    return flush(pass_of(self)) ? share(Py_None) : NULL;
}

static PyObject *decline_method(PyObject *self, PyObject *reason)
{
    return decline(pass_of(self), reason);
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
#define VISIT(name) Py_VISIT(pass_of(self)->name);
    PASS_OBJECTS(VISIT)
    return 0;
}

static int clear(PyObject *self)
{
#define CLEAR(name) Py_CLEAR(pass_of(self)->name);
    PASS_OBJECTS(CLEAR)
    return 0;
}

static void deallocate(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    clear(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

PyObject *make_pass_class(void)
{
    static PyMemberDef members[] = {
        {"pending", T_OBJECT, offsetof(struct pass, pending), READONLY, NULL},
        {0},
    };
    static PyMethodDef methods[] = {
        {"keep", pass_keep, METH_O, NULL},
        {"drop", pass_drop, METH_O, NULL},
        {"hold", pass_hold, METH_O, NULL},
        {"unwrap", pass_unwrap, METH_O, NULL},
        {"unwrap_all", pass_unwrap_all, METH_O, NULL},
        {"real", pass_real, METH_O, NULL},
        {"plain", pass_plain, METH_O, NULL},
        {"truth", pass_truth, METH_O, NULL},
        {"get", pass_get, METH_VARARGS, NULL},
        {"method", pass_method, METH_VARARGS, NULL},
        {"iterate", pass_iterate, METH_O, NULL},
        {"defer", defer_method, METH_VARARGS, NULL},
        {"flush", flush_method, METH_NOARGS, NULL},
        {"decline", decline_method, METH_O, NULL},
        WITH_KEYWORDS("call", pass_call),
        WITH_KEYWORDS("follow", pass_follow),
        WITH_KEYWORDS("run", pass_run),
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_members, members}, {Py_tp_methods, methods},    {Py_tp_traverse, traverse},
        {Py_tp_clear, clear},     {Py_tp_dealloc, deallocate}, {0},
    };
    static PyType_Spec spec = {"extension.Pass", sizeof(struct pass), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               slots};
    return PyType_FromSpec(&spec);
}
