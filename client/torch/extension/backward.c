#include "client/torch/extension/backward.h"

#include "client/torch/extension/call.h"
#include "client/torch/extension/collective.h"

enum { GRAD_X, GRAD_WEIGHT, GRAD_BIAS, GRAD_RESIDUAL, GRADS };
enum { GRAD_Y_COPY = GRADS, OTHER_GRAD_Y_COPY, GATE_COPY, MADE };

struct backward {
    struct call call;
    struct tensor grad_y, other_grad_y, gate;
    bool returns_grad_y;
    struct tensor made[MADE]; /* owned */
    syncbn_backward_args args;
};

static bool check_parameter_dtype(syncbn_layer *layer, PyObject *dtype)
{
    int code = find_dtype(dtype);
    if (code == OTHER_DTYPE || (layer->parameter_dtype && (int)layer->parameter_dtype != code)) {
        PyErr_SetString(bound.Unfit, "its weight has come back with another dtype");
        return false;
    }
    layer->parameter_dtype = code;
    return true;
}

static bool make_gradients(struct backward *backward, const struct backward_call *given)
{
    PyObject *x = given->kept[KEPT_X], *weight = given->kept[KEPT_WEIGHT], *wanted = given->wanted;
    const syncbn_fusion *fusion = &backward->call.fusion;
    /* A node without a residual has no input for one. */
    Py_ssize_t inputs = PySequence_Size(wanted);
    for (int i = 0; i < GRADS && i < inputs; i++) {
        bool is_wanted, is_vector = i == GRAD_WEIGHT || i == GRAD_BIAS;
        if (!take_bool(PySequence_GetItem(wanted, i), &is_wanted))
            return false;
        backward->returns_grad_y = is_wanted && i == GRAD_RESIDUAL &&
                                   fusion->activation == SYNCBN_IDENTITY &&
                                   !backward->call.mask.object;
        if (!is_wanted || backward->returns_grad_y)
            continue;
        PyObject *made = is_vector && weight == Py_None
                             ? CALL(bound.empty_vector, x, given->parameter_dtype)
                             : CALL(bound.empty_like, is_vector ? weight : x);
        if (!take_new_tensor(made, &backward->made[i]))
            return false;
    }
    return inputs >= 0;
}

static bool take_gradients(struct backward *backward, const struct backward_call *given)
{
    for (int i = !given->transforms; i < GRADS; i++)
        if (given->grads[i] != Py_None &&
            !take_new_tensor(share(given->grads[i]), &backward->made[i]))
            return false;
    return given->transforms || add_coefficients(&backward->call, given->grads[GRAD_X]);
}

/* Also if it is some channels of a wider tensor with that layout, as the gradient of a part of a
 * concatenation is. Then all strides outside the channels are longer by one factor. */
static bool has_layout_of(const struct tensor *tensor, const struct tensor *x)
{
    double factor = 0;
    for (int dim = 0; dim < x->dims; dim++) {
        if (x->sizes[dim] < 2)
            continue;
        const bool is_outside = x->strides[dim] > x->strides[1];
        const double own = (double)tensor->strides[dim] / (double)x->strides[dim];
        factor = is_outside && factor == 0 ? own : factor;
        if (is_outside ? own != factor || own < 1 : tensor->strides[dim] != x->strides[dim])
            return false;
    }
    return true;
}

/* The kernels are fastest on one layout. A tensor of another is copied to `place`, which is made if
 * need be. */
static bool match_layout(const struct tensor *x, struct tensor *tensor, struct tensor *place)
{
    if (!tensor->data || has_layout_of(tensor, x))
        return true;
    if (!place->object && !make_like(x->object, place))
        return false;
    if (has_layout_of(tensor, place))
        return true;
    PyObject *source = tensor->object;
    *tensor = *place;
    return take_nothing(CALL(bound.copy_, place->object, source));
}

static bool place_tensors(struct backward *backward)
{
    struct call *call = &backward->call;
    struct tensor *made = backward->made;
    /* The kernels may work in place. */
    if (!match_layout(&call->x, &backward->grad_y,
                      &made[made[GRAD_X].object ? GRAD_X : GRAD_Y_COPY]) ||
        !match_layout(&call->x, &backward->other_grad_y, &made[OTHER_GRAD_Y_COPY]) ||
        !match_layout(&call->x, &backward->gate, &made[GATE_COPY]))
        return false;
    syncbn_backward_args *args = &backward->args;
    args->saved = call->saved;
    args->x = as_input(&call->x);
    args->grad_y = as_input(&backward->grad_y);
    call->fusion.other_grad_y = as_input(&backward->other_grad_y);
    args->grad_x = as_output(&made[GRAD_X]);
    args->grad_residual = as_output(&made[GRAD_RESIDUAL]);
    args->grad_weight = made[GRAD_WEIGHT].data;
    args->grad_bias = made[GRAD_BIAS].data;
    bool gate_is_y = is_a_relu(call->fusion.activation);
    *(gate_is_y ? &args->y : &call->fusion.residual) = as_input(&backward->gate);
    return true;
}

static syncbn_status run_backward(syncbn_group *group, const void *arguments)
{
    const struct backward *backward = arguments;
    const struct call *call = &backward->call;
    return bound.backward(group, &call->layer, &call->batch, &backward->args, &call->fusion);
}

static syncbn_status run_post(syncbn_group *group, const void *arguments)
{
    const struct backward *backward = arguments;
    const struct call *call = &backward->call;
    return bound.backward_post(group, &call->layer, &call->batch, &backward->args, &call->fusion);
}

static syncbn_status run_wait(syncbn_group *group, const void *arguments)
{
    return bound.backward_wait(group);
}

static bool call_library(PyObject *link, collective function, const struct backward *backward)
{
    const struct call *call = &backward->call;
    return call_layer(link, "backward", call->x.device, call->batch.stream, function, backward);
}

/* The wait follows even if the convolution fails, so that the group can go on. */
static PyObject *run(const struct backward_call *given, const struct backward *backward)
{
    if (!given->convolution)
        return call_library(given->link, run_backward, backward) ? share(Py_None) : NULL;
    if (!call_library(given->link, run_post, backward))
        return NULL;
    OWNED results = PyObject_CallObject(bound.convolution_backward, given->convolution);
    OWNED error = take_error();
    bool has_waited = call_library(given->link, run_wait, backward);
    return (error ? restore_error(error) : has_waited) ? share(results) : NULL;
}

/* Usually a layer's last call is differentiated first, and then no Python need run. */
static PyObject *find_name(PyObject *link, PyObject *storage)
{
    OWNED pending = PyObject_GetAttr(link, names.pending);
    OWNED own = pending ? PyWeakref_NewRef(storage, NULL) : NULL;
    OWNED last = own && PySequence_Size(pending) > 0 ? PySequence_GetItem(pending, -1) : NULL;
    if (!last || last != own || PyList_Size(bound.announcements) > 0)
        return PyErr_Occurred() ? NULL : CALL_METHOD(link, names.name_for_backward, storage);
    return PySequence_DelItem(pending, -1) ? NULL : PyObject_GetAttr(link, names.name);
}

static PyObject *pack_gradients(const struct backward *backward, PyObject *grad_y)
{
    const struct tensor *made = backward->made;
    PyObject *residual = backward->returns_grad_y ? grad_y : made[GRAD_RESIDUAL].object;
    return PyTuple_Pack(GRADS + 1, or_none(made[GRAD_X].object), or_none(made[GRAD_WEIGHT].object),
                        or_none(made[GRAD_BIAS].object), or_none(residual), Py_None);
}

PyObject *layer_backward(const struct backward_call *given)
{
    struct backward backward = {0};
    struct call *call = &backward.call;
    PyObject *const *kept = given->kept;

    /* Hooks may have changed the tensors that forward kept. */
    bool ready = begin_call(call, kept[KEPT_X], given->grads != NULL,
                            (PyObject *[]){kept[KEPT_WEIGHT], Py_None}, given->activation) &&
                 check_parameter_dtype(&call->layer, given->parameter_dtype) &&
                 read_like(&call->x, "the gradient", given->grad_y, &backward.grad_y) &&
                 read_like(&call->x, "the gradient", given->other_grad_y, &backward.other_grad_y) &&
                 read_like(&call->x, "what was saved with it", kept[KEPT_GATE], &backward.gate) &&
                 add_mask(call, kept[KEPT_MASK]) && add_saved(call, given->saved) &&
                 (given->grads ? take_gradients : make_gradients)(&backward, given) &&
                 place_tensors(&backward) && take_name(call, find_name(given->link, call->storage));
    OWNED last = ready || refuse(given->link) ? run(given, &backward) : NULL;
    PyObject *result =
        last && !given->grads ? pack_gradients(&backward, given->grad_y) : share(last);
    for (int i = 0; i < MADE; i++)
        Py_XDECREF(backward.made[i].object);
    end_call(call);
    return result;
}
