#include "client/torch/extension/forward.h"

#include "client/torch/extension/call.h"
#include "client/torch/extension/collective.h"

static _Thread_local PyObject *checkpoint; /* owned; NULL for None */

PyObject *layer_get_checkpoint(PyObject *module, PyObject *nothing)
{
    return share(or_none(checkpoint));
}

PyObject *layer_set_checkpoint(PyObject *module, PyObject *context)
{
    replace(&checkpoint, context == Py_None ? NULL : context);
    return share(Py_None);
}

struct forward {
    struct call call;
    struct tensor residual;
    struct tensor y; /* owned */
    bool recomputes; /* with the statistics of an earlier call */
    syncbn_layer earlier;
    syncbn_forward_args args;
};

static bool read_number(PyObject *number, double *value)
{
    if (!PyFloat_CheckExact(number) && PyObject_TypeCheck(number, (PyTypeObject *)bound.Tensor)) {
        PyErr_SetString(bound.Unfit, "momentum and eps must be numbers");
        return false;
    }
    *value = PyFloat_AsDouble(number);
    return *value != -1 || !PyErr_Occurred();
}

static bool read_momentum(PyObject *momentum, syncbn_layer *layer)
{
    if (momentum == Py_None) {
        layer->momentum = layer->num_batches_tracked ? SYNCBN_CUMULATIVE : 0;
        return true;
    }
    if (!read_number(momentum, &layer->momentum))
        return false;
    if (layer->momentum >= 0 && layer->momentum <= 1)
        return true;
    PyErr_Format(bound.BadInput, "the momentum is %S; it must be from 0 to 1, or None", momentum);
    return false;
}

static bool add_earlier(struct forward *forward, PyObject *running)
{
    if (!running)
        return true;
    PyObject *statistics[3];
    forward->earlier.channels = forward->call.layer.channels;
    forward->call.fusion.earlier = &forward->earlier;
    return unpack(running, statistics, 3) &&
           read_running(&forward->call.x, statistics, &forward->earlier);
}

/* A storage, since a tensor takes twice as long to make. */
static PyObject *make_saved(const struct call *call)
{
    const long long size = length_of_saved(call) * (long long)sizeof(double);
    if (call->x.device == HOST)
        return call_with_int(bound.new_storage, size);
    OWNED keywords =
        Py_BuildValue("{ON}", names.device, PyObject_GetAttr(call->x.object, names.device));
    OWNED arguments = keywords ? Py_BuildValue("(L)", size) : NULL;
    return arguments ? PyObject_Call(bound.new_storage, arguments, keywords) : NULL;
}

static bool find_saved(struct forward *forward, PyObject *link, const struct places *places)
{
    struct call *call = &forward->call;
    OWNED earlier = checkpoint ? CALL_METHOD(checkpoint, names.recall, link, call->x.object,
                                             or_none(call->mask.object))
                               : share(Py_None);
    forward->recomputes = earlier != Py_None;
    return forward->recomputes ? take_storage(call, share(earlier))
           : places            ? add_saved(call, places->saved)
                               : take_storage(call, make_saved(call));
}

static bool place_tensors(struct forward *forward, const struct places *places)
{
    struct call *call = &forward->call;
    bool has_result = !places              ? make_like(call->x.object, &forward->y)
                      : places->transforms ? take_new_tensor(share(places->first), &forward->y)
                                           : add_coefficients(call, places->first);
    forward->args.saved = call->saved;
    forward->args.x = as_input(&call->x);
    forward->args.y = as_output(&forward->y);
    call->fusion.residual = as_input(&forward->residual);
    return has_result;
}

static syncbn_status run_forward(syncbn_group *group, const void *arguments)
{
    const struct forward *forward = arguments;
    const struct call *call = &forward->call;
    if (forward->recomputes)
        return bound.recompute(&call->layer, &call->batch, &forward->args, &call->fusion);
    return bound.forward(group, &call->layer, &call->batch, &forward->args, &call->fusion);
}

static bool note_pending(PyObject *link, PyObject *saved)
{
    OWNED pending = PyObject_GetAttr(link, names.pending);
    OWNED reference = pending ? PyWeakref_NewRef(saved, NULL) : NULL;
    return reference && take_nothing(CALL(bound.deque_append, pending, reference));
}

static bool borrow(PyObject *object, PyObject *name, PyObject **field)
{
    *field = PyObject_GetAttr(object, name);
    return take_nothing(*field);
}

bool read_call(PyObject *call, PyObject *fields[FIELDS])
{
    PyObject *const keys[FIELDS] = {[X] = names.x,
                                    [WEIGHT] = names.weight,
                                    [BIAS] = names.bias,
                                    [RESIDUAL] = names.residual,
                                    [MEAN] = names.running,
                                    [LINK] = names.link,
                                    [ACTIVATION] = names.activation,
                                    [EPS] = names.eps,
                                    [MOMENTUM] = names.momentum,
                                    [MASK] = names.mask};
    for (int i = 0; i < FIELDS; i++)
        if (keys[i] && !borrow(call, keys[i], &fields[i]))
            return false;
    return unpack(fields[MEAN], &fields[MEAN], 3);
}

static bool read_inputs(struct forward *forward, PyObject *const fields[FIELDS], bool is_resolved)
{
    struct call *call = &forward->call;
    return begin_call(call, fields[X], is_resolved, &fields[WEIGHT], fields[ACTIVATION]) &&
           read_running(&call->x, &fields[MEAN], &call->layer) &&
           read_number(fields[EPS], &call->layer.eps) &&
           read_like(&call->x, "z", fields[RESIDUAL], &forward->residual) &&
           add_mask(call, fields[MASK]);
}

PyObject *layer_evaluate(PyObject *module, PyObject *object)
{
    struct forward forward = {.call.layer.name = "in eval"};
    PyObject *fields[FIELDS];
    bool ready = read_call(object, fields) && read_inputs(&forward, fields, false) &&
                 place_tensors(&forward, NULL);
    forward.call.layer.training = false;
    OWNED y = forward.y.object;
    return ready && call_alone(forward.call.x.device, run_forward, &forward) ? share(y) : NULL;
}

PyObject *layer_forward(PyObject *const fields[FIELDS], bool wants_backward,
                        const struct places *places)
{
    struct forward forward = {.args.wants_backward = wants_backward};
    struct call *call = &forward.call;
    PyObject *link = fields[LINK];

    bool ready =
        read_inputs(&forward, fields, places != NULL) &&
        read_momentum(fields[MOMENTUM], &call->layer) &&
        (!places || add_earlier(&forward, places->earlier)) &&
        take_bool(PyObject_GetAttr(link, names.run_skipping), &call->fusion.ignores_empty) &&
        find_saved(&forward, link, places) && place_tensors(&forward, places) &&
        take_name(call, PyObject_GetAttr(link, names.name));
    bool done =
        (ready || refuse(link)) &&
        call_layer(link, "forward", call->x.device, call->batch.stream, run_forward, &forward) &&
        (forward.recomputes || note_pending(link, call->storage)) &&
        (!checkpoint || take_nothing(CALL_METHOD(checkpoint, names.record, link, fields[X],
                                                 fields[MASK], call->storage))) &&
        (!(places && forward.recomputes) ||
         take_nothing(CALL_METHOD(places->saved, names.set_, call->storage)));
    OWNED y = forward.y.object;
    PyObject *result = !done ? NULL : places ? share(Py_None) : PyTuple_Pack(2, y, call->storage);
    end_call(call);
    return result;
}

PyObject *layer_recompute(PyObject *module, PyObject *arguments)
{
    struct forward forward = {.recomputes = true};
    struct call *call = &forward.call;
    PyObject *link, *x, *mask, *residual, *saved, *activation;
    if (!PyArg_UnpackTuple(arguments, "recompute", 6, 6, &link, &x, &mask, &residual, &saved,
                           &activation))
        return NULL;
    bool ready = begin_call(call, x, false, (PyObject *[]){Py_None, Py_None}, activation) &&
                 read_like(&call->x, "z", residual, &forward.residual) && add_mask(call, mask) &&
                 add_saved(call, saved) && place_tensors(&forward, NULL) &&
                 take_name(call, PyObject_GetAttr(link, names.name));
    if (!ready ||
        !call_layer(link, "recompute", call->x.device, call->batch.stream, run_forward, &forward))
        Py_CLEAR(forward.y.object);
    end_call(call);
    return forward.y.object;
}
