#include "client/torch/extension/fusion/calls.h"

#include "client/torch/extension/fusion/handlers.h"
#include "client/torch/extension/fusion/values.h"

struct arguments {
    PyObject *tuple, *keywords; /* the latter may be NULL */
    bool are_for_a_module;      /* then the frames of its call go around its forward */
};

static PyObject *invoke(PyObject *self, PyCFunction convert, PyObject *function,
                        struct arguments given)
{
    OWNED tuple = map_values(convert, self, given.tuple);
    OWNED keywords = tuple && given.keywords ? map_values(convert, self, given.keywords) : NULL;
    if (!tuple || (given.keywords && !keywords))
        return NULL;
    OWNED callee = given.are_for_a_module ? CALL(bound.ModuleCall) : share(function);
    if (!callee || (given.are_for_a_module && PyObject_SetAttr(callee, names.forward, function)))
        return NULL;
    return PyObject_Call(callee, tuple, keywords);
}

static PyObject *call_as_it_is(PyObject *self, PyObject *callee, struct arguments given)
{
    OWNED function = pass_real(self, callee);
    return function ? invoke(self, pass_unwrap, function, given) : NULL;
}

static PyObject *find_by_id(PyObject *dictionary, PyObject *object)
{
    OWNED id = PyLong_FromVoidPtr(object);
    return id ? PyDict_GetItem(dictionary, id) : NULL;
}

static PyObject *find_handler(PyObject *self, PyObject *function)
{
    PyObject *handler = find_by_id(bound.norms, function);
    return handler || !pass_of(self)->pending ? handler : find_by_id(bound.uses, function);
}

static bool is_among(const struct pass *pass, PyObject *values)
{
    for (Py_ssize_t i = 0, count = PyTuple_Size(values); i < count; i++)
        if (is_pending(pass, PyTuple_GetItem(values, i)))
            return true;
    return false;
}

/* Only a module's forward is kept, since a nested function would keep its variables alive. */
static PyObject *find_copy(PyObject *self, PyObject *function, bool is_a_forward)
{
    PyObject *copies = is_a_forward ? pass_of(self)->copies : NULL;
    PyObject *known = find_item(copies, function);
    OWNED copy = known ? share(known) : CALL_METHOD(self, names.copy_of, function);
    return copy && copies && !known && PyDict_SetItem(copies, function, copy) ? NULL : share(copy);
}

static PyObject *follow_function(PyObject *self, PyObject *function, struct arguments given)
{
    OWNED handler = share(find_handler(self, function));
    if (handler) {
        OWNED result = run_handler(handler, pass_of(self), function, given.tuple, given.keywords);
        if (result != Py_NotImplemented)
            return share(result);
    } else if (is_a(function, bound.FunctionType)) {
        OWNED copy = find_copy(self, function, given.are_for_a_module);
        if (!copy || is_a(copy, bound.FunctionType))
            return copy ? invoke(self, pass_settle, copy, given) : NULL;
        if (copy != Py_None && is_among(pass_of(self), given.tuple))
            take_nothing(decline(pass_of(self), copy));
    }
    return call_as_it_is(self, function, given);
}

static PyObject *prepend(PyObject *first, PyObject *rest)
{
    const Py_ssize_t count = PyTuple_Size(rest) + 1;
    PyObject *all = PyTuple_New(count);
    for (Py_ssize_t i = 0; all && i < count; i++)
        PyTuple_SetItem(all, i, share(i ? PyTuple_GetItem(rest, i - 1) : first));
    return all;
}

/* Takes over `callee`, which may be NULL. */
static PyObject *follow(PyObject *self, PyObject *callee, struct arguments given)
{
    OWNED taken = callee;
    if (!taken || !is_a(taken, bound.MethodType))
        return taken ? follow_function(self, taken, given) : NULL;
    OWNED function = PyObject_GetAttr(taken, bound.name_of_function);
    OWNED owner = function ? PyObject_GetAttr(taken, names.__self__) : NULL;
    OWNED tuple = owner ? prepend(owner, given.tuple) : NULL;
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
    return PyTuple_Size(given.tuple) > 0 &&
           is_pending(pass_of(self), PyTuple_GetItem(given.tuple, 0));
}

static PyObject *call_module(PyObject *self, PyObject *module, struct arguments given)
{
    if (!pass_of(self)->pending && !find_by_id(bound.followed, module))
        return call_as_it_is(self, module, given);
    given.are_for_a_module = only_calls_forward(module);
    if (PyErr_Occurred())
        return NULL;
    if (given.are_for_a_module)
        return follow(self, PyObject_GetAttr(module, names.forward), given);
    if (is_given_the_norm(self, given))
        take_nothing(decline(pass_of(self), bound.hooked));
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
    if (is_a_module(callee))
        return call_module(self, callee, given);
    bool follows = is_given_the_norm(self, given) || may_lead_to_a_norm(self, callee);
    if (PyErr_Occurred())
        return NULL;
    return follows ? follow(self, share(callee), given) : call_as_it_is(self, callee, given);
}

/* For the traceback, if the norm fails after this frame has gone on. */
static bool note_frame(struct pass *pass)
{
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    OWNED instruction = PyObject_GetAttr(frame, names.f_lasti);
    OWNED place = instruction ? PyTuple_Pack(2, frame, instruction) : NULL;
    return place && PyList_Append(pass->calls, place) == 0;
}

PyObject *pass_call(PyObject *self, PyObject *all, PyObject *keywords)
{
    struct pass *pass = pass_of(self);
    OWNED before = share(pass->pending);
    PyObject *callee = PyTuple_GetItem(all, 0);
    OWNED tuple = callee ? PyTuple_GetSlice(all, 1, PY_SSIZE_T_MAX) : NULL;
    OWNED result =
        tuple ? call_anything(self, callee, (struct arguments){tuple, keywords, false}) : NULL;
    bool has_deferred = result && pass->pending && !is_pending(pass, before);
    return has_deferred && !note_frame(pass) ? NULL : share(result);
}

PyObject *pass_follow(PyObject *self, PyObject *all, PyObject *keywords)
{
    PyObject *callee = PyTuple_GetItem(all, 0);
    OWNED tuple = callee ? PyTuple_GetSlice(all, 1, PY_SSIZE_T_MAX) : NULL;
    return tuple ? follow(self, share(callee), (struct arguments){tuple, keywords, false}) : NULL;
}

static PyObject *follow_and_finish(PyObject *self, PyObject *all, PyObject *keywords)
{
    PyObject *finish = PyTuple_GetItem(all, 0);
    OWNED rest = finish ? PyTuple_GetSlice(all, 1, PY_SSIZE_T_MAX) : NULL;
    OWNED result = rest ? pass_follow(self, rest, keywords) : NULL;
    if (result || !rest || !PyErr_ExceptionMatches(PyExc_Exception))
        return result ? CALL(finish, result) : NULL;
    OWNED error = take_error();
    /* A failure of the pending norm has come first, and so replaces the exception. */
    if (take_nothing(CALL(finish, Py_None)))
        restore_error(error);
    return NULL;
}

/* The copies refer to the Pass, which would otherwise wait for the garbage collector. */
PyObject *pass_run(PyObject *self, PyObject *all, PyObject *keywords)
{
    OWNED copies = PyDict_New();
    replace(&pass_of(self)->copies, copies);
    PyObject *result = copies ? follow_and_finish(self, all, keywords) : NULL;
    Py_CLEAR(pass_of(self)->copies);
    return result;
}
