#include "client/torch/extension/layer.h"

#include "client/torch/extension/checks.h"
#include "client/torch/extension/collective.h"

/* What both directions have. */
struct call {
    PyObject *name; /* owned; the bytes of layer.name */
    struct tensor x, mask;
    syncbn_layer layer;
    syncbn_batch batch;
    syncbn_fusion fusion;
};

static struct channels channels_of(const struct call *call)
{
    return (struct channels){call->x.sizes[1], call->x.device};
}

/* As Saved in call.py: the statistics, the parameters, and the count of a mask. */
static int64_t size_of_saved(const struct call *call)
{
    return (call->x.sizes[1] * 4 + (call->mask.object != NULL)) * (int64_t)sizeof(double);
}

static double *place_saved(struct call *call, double *saved)
{
    call->fusion.parameters = saved + call->x.sizes[1] * 2;
    call->fusion.valid = saved + call->x.sizes[1] * 4;
    return saved;
}

static syncbn_input as_input(const struct tensor *tensor)
{
    return (syncbn_input){tensor->data, tensor->strides};
}

static syncbn_output as_output(const struct tensor *tensor)
{
    return (syncbn_output){tensor->data, tensor->strides};
}

static bool make_like(PyObject *object, struct tensor *tensor)
{
    return take_new_tensor(CALL(bound.empty_like, object), tensor);
}

static bool describe_batch(const struct tensor *x, syncbn_batch *batch)
{
    batch->dtype = x->dtype;
    batch->dims = x->dims;
    memcpy(batch->sizes, x->sizes, sizeof batch->sizes);
    if (x->device != HOST) {
        batch->device = SYNCBN_CUDA;
        return take_address(call_with_int(bound.current_stream, x->device), &batch->stream);
    }
    int64_t threads;
    if (!take_int(PyObject_CallObject(bound.get_num_threads, NULL), &threads))
        return false;
    batch->threads = (unsigned)threads;
    batch->run_on_threads = bound.run_on_threads;
    return true;
}

static bool read_activation(PyObject *activation, syncbn_fusion *fusion)
{
    fusion->activation = code_of(activation);
    PyObject *slope = PyErr_Occurred() ? NULL : PyTuple_GetItem(activation, 1);
    fusion->negative_slope = slope ? PyFloat_AsDouble(slope) : 0;
    return !PyErr_Occurred();
}

static bool begin_call(struct call *call, PyObject *x, PyObject *const parameters[2],
                       PyObject *activation)
{
    if (!read_input(x, &call->x))
        return false;
    call->layer.channels = call->x.sizes[1];
    call->layer.training = true;
    return read_parameters(channels_of(call), parameters, &call->layer) &&
           read_activation(activation, &call->fusion) && describe_batch(&call->x, &call->batch);
}

static bool add_mask(struct call *call, PyObject *mask)
{
    if (!read_mask(&call->x, mask, &call->mask))
        return false;
    call->fusion.mask = as_input(&call->mask);
    return true;
}

/* The package itself has made the tensor, with the size and dtype that the library takes. */
static bool add_coefficients(struct call *call, PyObject *coefficients)
{
    struct tensor tensor;
    if (!read_tensor(coefficients, &tensor))
        return false;
    call->fusion.coefficients = tensor.data;
    return true;
}

/* Takes over `name`, a Name. */
static bool take_name(struct call *call, PyObject *name)
{
    call->name = name ? PyObject_GetAttr(name, names.encoded) : NULL;
    Py_XDECREF(name);
    call->layer.name = call->name ? PyBytes_AsString(call->name) : NULL;
    return call->layer.name != NULL;
}

static _Thread_local PyObject *checkpoint; /* owned; NULL for None */

PyObject *layer_get_checkpoint(PyObject *module, PyObject *nothing)
{
    return Py_BuildValue("O", or_none(checkpoint));
}

PyObject *layer_set_checkpoint(PyObject *module, PyObject *context)
{
    PyObject *old = checkpoint;
    checkpoint = context == Py_None ? NULL : context;
    Py_XINCREF(checkpoint);
    Py_XDECREF(old);
    return Py_BuildValue("");
}

struct forward {
    struct call call;
    struct tensor residual;
    struct tensor y; /* owned */
    PyObject *saved; /* owned */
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
    if (running == Py_None)
        return true;
    PyObject *statistics[3];
    forward->earlier.channels = forward->call.layer.channels;
    forward->call.fusion.earlier = &forward->earlier;
    return unpack(running, statistics, 3) &&
           read_running(channels_of(&forward->call), statistics, &forward->earlier);
}

/* A storage, since a tensor takes twice as long to make. */
static PyObject *make_saved(const struct call *call)
{
    if (call->x.device == HOST)
        return call_with_int(bound.UntypedStorage, size_of_saved(call));
    PyObject *device = PyObject_GetAttr(call->x.object, names.device);
    PyObject *keywords = device ? Py_BuildValue("{ON}", names.device, device) : NULL;
    PyObject *arguments = keywords ? Py_BuildValue("(L)", (long long)size_of_saved(call)) : NULL;
    PyObject *saved = arguments ? PyObject_Call(bound.UntypedStorage, arguments, keywords) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(keywords);
    return saved;
}

static PyObject *recall_or_make_saved(struct forward *forward, PyObject *link)
{
    if (checkpoint) {
        PyObject *earlier = CALL_METHOD(checkpoint, names.recall, link, forward->call.x.object);
        forward->recomputes = earlier != Py_None;
        if (forward->recomputes)
            return earlier;
        Py_DECREF(earlier);
    }
    return make_saved(&forward->call);
}

static bool make_outputs(struct forward *forward, PyObject *link)
{
    struct call *call = &forward->call;
    if (!call->fusion.coefficients && !make_like(call->x.object, &forward->y))
        return false;
    forward->saved = recall_or_make_saved(forward, link);
    void *saved;
    if (!forward->saved || !take_address(CALL(bound.storage_data_ptr, forward->saved), &saved))
        return false;
    forward->args.x = as_input(&call->x);
    forward->args.y = as_output(&forward->y);
    forward->args.saved = place_saved(call, saved);
    call->fusion.residual = as_input(&forward->residual);
    return true;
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
    PyObject *pending = PyObject_GetAttr(link, names.pending);
    PyObject *reference = pending ? PyWeakref_NewRef(saved, NULL) : NULL;
    bool noted = reference && take_nothing(CALL(bound.deque_append, pending, reference));
    Py_XDECREF(pending);
    Py_XDECREF(reference);
    return noted;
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

PyObject *layer_forward(PyObject *const fields[FIELDS], bool wants_backward, PyObject *earlier,
                        PyObject *coefficients)
{
    struct forward forward = {.args.wants_backward = wants_backward};
    struct call *call = &forward.call;
    PyObject *link = fields[LINK];

    bool ready =
        begin_call(call, fields[X], &fields[WEIGHT], fields[ACTIVATION]) &&
        read_running(channels_of(call), &fields[MEAN], &call->layer) &&
        read_number(fields[EPS], &call->layer.eps) &&
        read_momentum(fields[MOMENTUM], &call->layer) &&
        read_like(&call->x, "z", fields[RESIDUAL], &forward.residual) &&
        add_mask(call, fields[MASK]) && add_earlier(&forward, earlier) &&
        add_coefficients(call, coefficients) &&
        take_bool(PyObject_GetAttr(link, names.run_skipping), &call->fusion.ignores_empty) &&
        make_outputs(&forward, link) && take_name(call, PyObject_GetAttr(link, names.name));
    bool done =
        (ready || refuse(link)) &&
        call_layer(link, "forward", call->x.device, call->batch.stream, run_forward, &forward) &&
        (forward.recomputes || note_pending(link, forward.saved)) &&
        (!checkpoint ||
         take_nothing(CALL_METHOD(checkpoint, names.record, link, fields[X], forward.saved)));
    PyObject *first = forward.y.object ? forward.y.object : coefficients;
    PyObject *result = done ? PyTuple_Pack(2, first, forward.saved) : NULL;
    Py_XDECREF(forward.y.object);
    Py_XDECREF(forward.saved);
    Py_XDECREF(call->name);
    return result;
}

enum { GRAD_X, GRAD_WEIGHT, GRAD_BIAS, GRAD_RESIDUAL, GRADS, GRAD_Y_COPY = GRADS, GATE_COPY, MADE };

struct backward {
    struct call call;
    struct tensor grad_y, gate;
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

static bool read_saved(struct backward *backward, PyObject *saved)
{
    void *data;
    int64_t size;
    if (!take_address(CALL(bound.storage_data_ptr, saved), &data) ||
        !take_int(CALL(bound.storage_nbytes, saved), &size))
        return false;
    if (size == size_of_saved(&backward->call)) {
        backward->args.saved = place_saved(&backward->call, data);
        return true;
    }
    PyErr_SetString(bound.Unfit, "its statistics have come back with another size");
    return false;
}

static bool make_gradients(struct backward *backward, PyObject *wanted, PyObject *weight,
                           PyObject *dtype)
{
    PyObject *x = backward->call.x.object;
    /* A node without a residual has no input for one. */
    Py_ssize_t inputs = PySequence_Size(wanted);
    for (int i = 0; i < GRADS && i < inputs; i++) {
        bool is_wanted, is_vector = i == GRAD_WEIGHT || i == GRAD_BIAS;
        if (!take_bool(PySequence_GetItem(wanted, i), &is_wanted))
            return false;
        if (!is_wanted || (i == GRAD_X && backward->call.fusion.coefficients))
            continue;
        PyObject *made = is_vector && weight == Py_None
                             ? CALL(bound.empty_vector, x, dtype)
                             : CALL(bound.empty_like, is_vector ? weight : x);
        if (!take_new_tensor(made, &backward->made[i]))
            return false;
    }
    return inputs >= 0;
}

static bool have_same_layout(const struct tensor *a, const struct tensor *b)
{
    for (int dim = 0; dim < a->dims; dim++)
        if (a->sizes[dim] > 1 && a->strides[dim] != b->strides[dim])
            return false;
    return true;
}

/* The kernels are fastest on one layout. A tensor of another is copied to `place`, which is made if
 * need be. */
static bool match_layout(const struct tensor *x, struct tensor *tensor, struct tensor *place)
{
    if (!tensor->data || have_same_layout(tensor, x))
        return true;
    if (!place->object && !make_like(x->object, place))
        return false;
    if (have_same_layout(tensor, place))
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
        !match_layout(&call->x, &backward->gate, &made[GATE_COPY]))
        return false;
    syncbn_backward_args *args = &backward->args;
    args->x = as_input(&call->x);
    args->grad_y = as_input(&backward->grad_y);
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

PyObject *layer_backward(PyObject *link, PyObject *grad_y, PyObject *kept, PyObject *saved,
                         PyObject *activation, PyObject *parameter_dtype, PyObject *wanted,
                         PyObject *coefficients)
{
    enum { KEPT_X, KEPT_GATE, KEPT_WEIGHT, KEPT_MASK, KEPT };
    PyObject *tensors[KEPT];
    if (!unpack(kept, tensors, KEPT))
        return NULL;
    struct backward backward = {0};
    struct call *call = &backward.call;

    /* Hooks may have changed the tensors that forward kept. */
    bool ready =
        begin_call(call, tensors[KEPT_X], (PyObject *[]){tensors[KEPT_WEIGHT], Py_None},
                   activation) &&
        check_parameter_dtype(&call->layer, parameter_dtype) &&
        read_like(&call->x, "the gradient", grad_y, &backward.grad_y) &&
        read_like(&call->x, "what was saved with it", tensors[KEPT_GATE], &backward.gate) &&
        add_mask(call, tensors[KEPT_MASK]) && add_coefficients(call, coefficients) &&
        read_saved(&backward, saved) &&
        make_gradients(&backward, wanted, tensors[KEPT_WEIGHT], parameter_dtype) &&
        place_tensors(&backward) &&
        take_name(call, CALL_METHOD(link, names.name_for_backward, saved));
    bool done = (ready || refuse(link)) && call_layer(link, "backward", call->x.device,
                                                      call->batch.stream, run_backward, &backward);
    struct tensor *made = backward.made;
    PyObject *first = made[GRAD_X].object ? made[GRAD_X].object : coefficients;
    PyObject *result = done
                           ? PyTuple_Pack(GRADS + 1, first, or_none(made[1].object),
                                          or_none(made[2].object), or_none(made[3].object), Py_None)
                           : NULL;
    for (int i = 0; i < MADE; i++)
        Py_XDECREF(made[i].object);
    Py_XDECREF(call->name);
    return result;
}
