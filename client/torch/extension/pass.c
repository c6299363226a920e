#include "client/torch/extension/pass.h"

#include <structmember.h>

enum { PENDING, PRIVATE, VARIABLES, CALLS, OBJECTS };

struct pass {
    PyObject base;
    PyObject *objects[OBJECTS];
    Py_ssize_t references;
};

#define MEMBER(self, which) (((struct pass *)(self))->objects[which])

static bool has_pending(PyObject *self)
{
    return or_none(MEMBER(self, PENDING)) != Py_None;
}

static bool is_pending(PyObject *self, PyObject *value)
{
    return value == MEMBER(self, PENDING) && has_pending(self);
}

static bool is_a(PyObject *value, PyObject *type)
{
    return (PyObject *)Py_TYPE(value) == type;
}

static bool flush(PyObject *self)
{
    return !has_pending(self) || take_nothing(CALL_METHOD(self, names.flush));
}

/* Values */

static PyObject *settle(PyObject *self, PyObject *value)
{
    bool has_run = is_a(value, bound.Deferred) && !is_pending(self, value);
    return has_run ? PyObject_GetAttr(value, names.y) : share(value);
}

static PyObject *keep(PyObject *self, PyObject *value)
{
    ((struct pass *)self)->references += is_pending(self, value);
    if (value == MEMBER(self, PRIVATE))
        Py_CLEAR(MEMBER(self, PRIVATE));
    return share(value);
}

static PyObject *drop(PyObject *self, PyObject *value)
{
    ((struct pass *)self)->references -= is_pending(self, value);
    return share(Py_None);
}

static PyObject *unwrap(PyObject *self, PyObject *value)
{
    OWNED result = !is_pending(self, value) || flush(self) ? settle(self, value) : NULL;
    return result ? keep(self, result) : NULL;
}

static PyObject *real(PyObject *self, PyObject *value)
{
    return flush(self) ? unwrap(self, value) : NULL;
}

static PyObject *plain(PyObject *self, PyObject *value)
{
    int is_scalar = PySet_Contains(bound.scalars, (PyObject *)Py_TYPE(value));
    return is_scalar < 0 ? NULL : is_scalar ? share(value) : real(self, value);
}

/* Of a tuple or a dictionary. */
static PyObject *map(PyCFunction convert, PyObject *self, PyObject *values)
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

static PyObject *unwrap_all(PyObject *self, PyObject *values)
{
    return map(unwrap, self, values);
}

static PyObject *hold(PyObject *self, PyObject *reader)
{
    return has_pending(self) && PyList_Append(MEMBER(self, VARIABLES), reader) ? NULL
                                                                               : share(Py_None);
}

/* Calls */

struct arguments {
    PyObject *tuple, *keywords; /* the latter may be NULL */
    bool are_for_a_module;      /* then the frames of its call go around its forward */
};

static PyObject *invoke(PyObject *self, PyCFunction convert, PyObject *function,
                        struct arguments given)
{
    OWNED tuple = map(convert, self, given.tuple);
    OWNED keywords = tuple && given.keywords ? map(convert, self, given.keywords) : NULL;
    if (!tuple || (given.keywords && !keywords))
        return NULL;
    OWNED callee = given.are_for_a_module ? CALL(bound.ModuleCall) : share(function);
    if (!callee || (given.are_for_a_module && PyObject_SetAttr(callee, names.forward, function)))
        return NULL;
    return PyObject_Call(callee, tuple, keywords);
}

static PyObject *call_as_it_is(PyObject *self, PyObject *callee, struct arguments given)
{
    OWNED function = real(self, callee);
    return function ? invoke(self, unwrap, function, given) : NULL;
}

static PyObject *find_by_id(PyObject *dictionary, PyObject *object)
{
    OWNED id = PyLong_FromVoidPtr(object);
    return id ? PyDict_GetItem(dictionary, id) : NULL;
}

static PyObject *find_handler(PyObject *self, PyObject *function)
{
    PyObject *handler = find_by_id(bound.norms, function);
    return handler || !has_pending(self) ? handler : find_by_id(bound.uses, function);
}

static PyObject *follow_function(PyObject *self, PyObject *function, struct arguments given)
{
    OWNED handler = share(find_handler(self, function));
    if (handler) {
        OWNED keywords = given.keywords ? share(given.keywords) : PyDict_New();
        OWNED result = keywords ? CALL(handler, self, given.tuple, keywords) : NULL;
        if (result != Py_NotImplemented)
            return share(result);
    } else if (is_a(function, bound.FunctionType)) {
        OWNED copy = CALL_METHOD(self, names.copy_of, function, given.tuple);
        if (copy != Py_None)
            return copy ? invoke(self, settle, copy, given) : NULL;
    }
    return call_as_it_is(self, function, given);
}

/* Takes over `callee`, which may be NULL. */
static PyObject *follow(PyObject *self, PyObject *callee, struct arguments given)
{
    OWNED taken = callee;
    if (!taken || !is_a(taken, bound.MethodType))
        return taken ? follow_function(self, taken, given) : NULL;
    OWNED function = CALL(bound.function_of, taken);
    OWNED first = Py_BuildValue("(N)", PyObject_GetAttr(taken, names.__self__));
    OWNED tuple = function && first ? PySequence_Concat(first, given.tuple) : NULL;
    given.tuple = tuple;
    return tuple ? follow_function(self, function, given) : NULL;
}

static bool has_any(PyObject *dictionary, PyObject *keys)
{
    for (Py_ssize_t i = 0, count = PyTuple_Size(keys); i < count; i++)
        if (PyObject_IsTrue(or_none(PyDict_GetItem(dictionary, PyTuple_GetItem(keys, i)))))
            return true;
    return false;
}

/* The caller looks for an exception. */
static bool only_calls_forward(PyObject *module)
{
    OWNED own = PyObject_GetAttr(module, names.__dict__);
    OWNED outer = own ? PyObject_GetAttr((PyObject *)Py_TYPE(module), names.__call__) : NULL;
    OWNED inner = outer ? PyObject_GetAttr((PyObject *)Py_TYPE(module), names._call_impl) : NULL;
    return outer == bound.outer_call && inner == bound.inner_call &&
           !has_any(own, bound.own_hooks) && !has_any(bound.modules, bound.global_hooks);
}

PyObject *pass_only_calls_forward(PyObject *self, PyObject *module)
{
    bool answer = only_calls_forward(module);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(answer);
}

static bool is_given_the_norm(PyObject *self, struct arguments given)
{
    return PyTuple_Size(given.tuple) > 0 && is_pending(self, PyTuple_GetItem(given.tuple, 0));
}

static PyObject *call_module(PyObject *self, PyObject *module, struct arguments given)
{
    if (!has_pending(self) && !find_by_id(bound.followed, module))
        return call_as_it_is(self, module, given);
    given.are_for_a_module = only_calls_forward(module);
    if (PyErr_Occurred())
        return NULL;
    if (given.are_for_a_module)
        return follow(self, PyObject_GetAttr(module, names.forward), given);
    if (is_given_the_norm(self, given) &&
        !take_nothing(CALL_METHOD(self, names.decline, bound.hooked)))
        return NULL;
    return call_as_it_is(self, module, given);
}

/* A method of a followed module does, and so does a function that is nested in a method. The caller
 * looks for an exception. */
static bool may_lead_to_a_norm(PyObject *self, PyObject *callee)
{
    if (is_a(callee, bound.MethodType)) {
        OWNED owner = PyObject_GetAttr(callee, names.__self__);
        return owner && (find_by_id(bound.followed, owner) || is_a(owner, bound.Deferred) ||
                         is_a(owner, bound.Tensor));
    }
    if (find_handler(self, callee))
        return true;
    OWNED code = is_a(callee, bound.FunctionType) ? PyObject_GetAttr(callee, names.__code__) : NULL;
    OWNED free_names = code ? PyObject_GetAttr(code, names.co_freevars) : NULL;
    return free_names && PySequence_Contains(free_names, names.self) > 0;
}

static PyObject *call_anything(PyObject *self, PyObject *callee, struct arguments given)
{
    if (PyObject_TypeCheck(callee, (PyTypeObject *)bound.Module))
        return call_module(self, callee, given);
    bool follows = is_given_the_norm(self, given) || may_lead_to_a_norm(self, callee);
    if (PyErr_Occurred())
        return NULL;
    return follows ? follow(self, share(callee), given) : call_as_it_is(self, callee, given);
}

/* For the traceback, if the norm fails after this frame has gone on. */
static bool note_call(PyObject *self)
{
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    OWNED place = Py_BuildValue("(ON)", frame, PyObject_GetAttr(frame, names.f_lasti));
    return place && PyList_Append(MEMBER(self, CALLS), place) == 0;
}

static PyObject *call(PyObject *self, PyObject *all, PyObject *keywords)
{
    OWNED before = share(MEMBER(self, PENDING));
    PyObject *callee = PyTuple_GetItem(all, 0);
    OWNED tuple = callee ? PyTuple_GetSlice(all, 1, PY_SSIZE_T_MAX) : NULL;
    OWNED result =
        tuple ? call_anything(self, callee, (struct arguments){tuple, keywords, false}) : NULL;
    bool has_deferred = result && has_pending(self) && !is_pending(self, before);
    return has_deferred && !note_call(self) ? NULL : share(result);
}

static PyObject *enter(PyObject *self, PyObject *all, PyObject *keywords)
{
    PyObject *callee = PyTuple_GetItem(all, 0);
    OWNED tuple = callee ? PyTuple_GetSlice(all, 1, PY_SSIZE_T_MAX) : NULL;
    return tuple ? follow(self, share(callee), (struct arguments){tuple, keywords, false}) : NULL;
}

static PyObject *run(PyObject *self, PyObject *all, PyObject *keywords)
{
    PyObject *finish = PyTuple_GetItem(all, 0);
    OWNED rest = finish ? PyTuple_GetSlice(all, 1, PY_SSIZE_T_MAX) : NULL;
    OWNED result = rest ? enter(self, rest, keywords) : NULL;
    if (result || !rest || !PyErr_ExceptionMatches(PyExc_Exception))
        return result ? CALL(finish, result) : NULL;
    OWNED error = take_error();
    /* A failure of the pending norm has come first, and so replaces the exception. */
    if (take_nothing(CALL(finish, Py_None)))
        restore_error(error);
    return NULL;
}

/* The class */

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    for (int i = 0; i < OBJECTS; i++)
        Py_VISIT(MEMBER(self, i));
    return 0;
}

static int clear(PyObject *self)
{
    for (int i = 0; i < OBJECTS; i++)
        Py_CLEAR(MEMBER(self, i));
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
        {"pending", T_OBJECT, offsetof(struct pass, objects[PENDING]), 0, NULL},
        {"private", T_OBJECT, offsetof(struct pass, objects[PRIVATE]), 0, NULL},
        {"variables", T_OBJECT, offsetof(struct pass, objects[VARIABLES]), 0, NULL},
        {"calls", T_OBJECT, offsetof(struct pass, objects[CALLS]), 0, NULL},
        {"references", T_PYSSIZET, offsetof(struct pass, references), 0, NULL},
        {0},
    };
    static PyMethodDef methods[] = {
        {"keep", keep, METH_O, NULL},     {"drop", drop, METH_O, NULL},
        {"hold", hold, METH_O, NULL},     {"settle", settle, METH_O, NULL},
        {"unwrap", unwrap, METH_O, NULL}, {"unwrap_all", unwrap_all, METH_O, NULL},
        {"real", real, METH_O, NULL},     {"plain", plain, METH_O, NULL},
        WITH_KEYWORDS("call", call),      WITH_KEYWORDS("follow", enter),
        WITH_KEYWORDS("run", run),        {0},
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
