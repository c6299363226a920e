#include "client/torch/extension/fusion/pending.h"

#include "client/torch/extension/call.h"
#include "client/torch/extension/usual_layer.h"

PyObject *pass_settle(PyObject *self, PyObject *value)
{
    bool has_run = is_a(value, bound.Deferred) && !is_pending(pass_of(self), value);
    return has_run ? PyObject_GetAttr(value, names.y) : share(value);
}

PyObject *defer(struct pass *pass, PyObject *normalize, PyObject *layer, PyObject *x)
{
    OWNED variables = PyList_New(0);
    OWNED calls = variables ? PyList_New(0) : NULL;
    OWNED norm = calls ? CALL(bound.Deferred) : NULL;
    if (!norm)
        return NULL;
    replace(&pass->pending, norm);
    replace(&pass->normalize, normalize);
    replace(&pass->layer, layer);
    replace(&pass->x, x);
    replace(&pass->residual, Py_None);
    replace(&pass->reason, bound.nothing_follows);
    replace(&pass->variables, variables);
    replace(&pass->calls, calls);
    pass->references = 1;
    return share(norm);
}

PyObject *decline(struct pass *pass, PyObject *reason)
{
    if (pass->pending)
        replace(&pass->reason, reason);
    return share(Py_NotImplemented);
}

static PyObject *move_out(PyObject **member)
{
    PyObject *object = *member;
    *member = NULL;
    return object;
}

static PyObject *normalize(struct pass *pass, PyObject *x, PyObject *activation)
{
    OWNED function = move_out(&pass->normalize);
    OWNED layer = move_out(&pass->layer);
    OWNED residual = move_out(&pass->residual);
    OWNED reason = move_out(&pass->reason);
    OWNED link = PyObject_GetAttr(layer, names._syncbn);
    OWNED outcome = link ? PyObject_GetAttr(link, names.fusion) : NULL;
    if (!outcome || PyObject_SetAttr(outcome, names.expected, reason))
        return NULL;
    OWNED y = function == bound.run_layer ? run_if_usual(layer, x, residual, activation, Py_None)
                                          : share(Py_None);
    return y == Py_None ? CALL(function, layer, x, residual, activation) : share(y);
}

static bool substitute(PyObject *norm, PyObject *y, PyObject *variables)
{
    for (Py_ssize_t i = 0, count = PyList_Size(variables); i < count; i++) {
        OWNED closure = PyObject_GetAttr(PyList_GetItem(variables, i), names.__closure__);
        PyObject *cell = closure ? PyTuple_GetItem(closure, 0) : NULL;
        OWNED value = cell ? PyObject_GetAttr(cell, names.cell_contents) : NULL;
        if (!value || (value == norm && PyObject_SetAttr(cell, names.cell_contents, y)))
            return false;
    }
    return PyObject_SetAttr(norm, names.y, y) == 0;
}

/* After a failure the variables get x, so that a debugger finds a tensor there. */
static PyObject *run(struct pass *pass, PyObject *activation)
{
    OWNED norm = move_out(&pass->pending);
    OWNED x = move_out(&pass->x);
    OWNED variables = move_out(&pass->variables);
    OWNED calls = move_out(&pass->calls);
    Py_CLEAR(pass->unshared);
    OWNED y = normalize(pass, x, activation);
    OWNED error = y ? NULL : take_error();
    if (!substitute(norm, y ? y : x, variables))
        return NULL;
    if (error && take_nothing(CALL(bound.add_to_traceback, error, calls)))
        restore_error(error);
    return share(y);
}

bool flush(struct pass *pass)
{
    if (!pass->pending)
        return true;
    OWNED y = run(pass, bound.identity);
    replace(&pass->unshared, pass->references == 1 ? y : NULL);
    return y != NULL;
}

PyObject *take_activation(struct pass *pass, PyObject *activation, bool works_in_place)
{
    if (activation == bound.identity)
        return share(pass->pending);
    bool fits = works_in_place || pass->references == 1;
    if (fits && pass->residual != Py_None &&
        !take_bool(CALL(bound.saves_nothing_new, activation, as_bool(works_in_place), pass->x,
                        pass->residual, as_bool(pass->owns_residual)),
                   &fits))
        return NULL;
    return fits ? run(pass, activation) : decline(pass, bound.used_again);
}

/* Whether the library could add them, and give the sum the layout of its first operand. The caller
 * looks for an exception. */
static bool can_add(PyObject *norms_input, PyObject *other, bool is_other_first)
{
    struct tensor x, residual;
    bool is_kept;
    return is_a(other, bound.Tensor) && is_readable(norms_input, &x) &&
           is_readable(other, &residual) && is_like(&x, &residual) &&
           (!is_other_first ||
            (memcmp(x.strides, residual.strides, x.dims * sizeof *x.strides) == 0 &&
             take_bool(CALL(bound.is_layout_kept, other), &is_kept) && is_kept));
}

static bool is_zero(PyObject *value)
{
    return PyLong_CheckExact(value) && !PyObject_IsTrue(value);
}

PyObject *take_addition(struct pass *pass, PyObject *left, PyObject *right, bool works_in_place)
{
    const bool is_left = is_pending(pass, left), is_last_use = pass->references == 1;
    if (is_left == is_pending(pass, right))
        return share(Py_NotImplemented);
    OWNED other = pass_settle(&pass->base, is_left ? right : left);
    if (!other)
        return NULL;
    /* A sum of branches often starts from 0. */
    if (is_last_use && is_zero(other))
        return share(pass->pending);
    if (!can_add(pass->x, other, !is_left))
        return PyErr_Occurred() ? NULL : share(Py_NotImplemented);
    const bool is_unshared = other == pass->unshared, is_first = pass->residual == Py_None;
    /* The sum cannot go where the other operand is, so nothing else may refer to that. */
    if (is_left ? !is_last_use && !works_in_place
                : !is_last_use || (works_in_place && !is_unshared))
        return decline(pass, bound.used_again);
    OWNED residual = is_first ? share(other) : PyNumber_Add(pass->residual, other);
    if (!residual)
        return NULL;
    replace(&pass->residual, residual);
    pass->owns_residual = is_unshared || !is_first;
    Py_CLEAR(pass->unshared);
    return share(pass->pending);
}
