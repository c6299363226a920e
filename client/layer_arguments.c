#include "client/layer_arguments.h"

#include "client/request.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <stdlib.h>

static_assert(SYNCBN_MAX_DIMS == SBN_MAX_AXES + 1, "every dimension but the channel is an axis");
static_assert((int)SYNCBN_FLOAT32 == SBN_FLOAT32 && (int)SYNCBN_FLOAT64 == SBN_FLOAT64 &&
                  (int)SYNCBN_FLOAT16 == SBN_FLOAT16 && (int)SYNCBN_BFLOAT16 == SBN_BFLOAT16,
              "the public dtypes are the kernels'");
static_assert((int)SYNCBN_RELU == SBN_RELU && (int)SYNCBN_RELU6 == SBN_RELU6 &&
                  (int)SYNCBN_LEAKY_RELU == SBN_LEAKY_RELU && (int)SYNCBN_SILU == SBN_SILU &&
                  (int)SYNCBN_GELU == SBN_GELU && (int)SYNCBN_HARDSWISH == SBN_HARDSWISH,
              "the public activations are the kernels'");

/* Beyond any address space, and far from overflowing an offset in bytes. */
#define MOST_ELEMENTS (INT64_C(1) << 56)

#define bad_argument(layer, format, ...)                                                           \
    client_fail(SBN_ERR_ARGUMENT, "layer \"%s\": " format, SBN_PRINTABLE((layer)->name),           \
                ##__VA_ARGS__)

struct tensor_argument {
    const char *name;
    const void *data;
    const int64_t *strides;
    bool required;
};

static bool is_dtype(syncbn_dtype dtype)
{
    return dtype >= SYNCBN_FLOAT32 && dtype <= SYNCBN_BFLOAT16;
}

static int axis_of(int dim)
{
    return dim == 0 ? 0 : dim - 1;
}

static sbn_status describe_shape(struct sbn_tensors *tensors, const syncbn_layer *layer,
                                 const syncbn_batch *batch)
{
    if (!is_dtype(batch->dtype))
        return bad_argument(layer, "the batch's dtype is %d, which is no syncbn_dtype",
                            batch->dtype);
    if (batch->layout != SYNCBN_CHANNELS_FIRST && batch->layout != SYNCBN_CHANNELS_LAST)
        return bad_argument(layer, "the batch's layout is %d, which is no syncbn_layout",
                            batch->layout);
    if (batch->device != SYNCBN_HOST && batch->device != SYNCBN_CUDA)
        return bad_argument(layer, "the batch's device is %d, which is no syncbn_device",
                            batch->device);
    if (batch->dims < 2 || batch->dims > SYNCBN_MAX_DIMS)
        return bad_argument(layer, "the batch has %d dimensions; it must have from 2 to %d",
                            batch->dims, SYNCBN_MAX_DIMS);
    if (batch->sizes[1] != (int64_t)layer->channels)
        return bad_argument(layer, "the batch has %" PRId64 " channels, and the layer has %zu",
                            batch->sizes[1], layer->channels);

    tensors->dtype = (enum sbn_dtype)batch->dtype;
    tensors->channels = (int)layer->channels;
    tensors->axes = batch->dims - 1;
    tensors->count = 1;
    int64_t room = MOST_ELEMENTS / tensors->channels;
    for (int dim = 0; dim < batch->dims; dim++) {
        int64_t size = batch->sizes[dim];
        if (dim == 1)
            continue;
        if (size < 0)
            return bad_argument(
                layer, "the batch's size %d is %" PRId64 "; it must not be negative", dim, size);
        if (size > room)
            return client_fail(SBN_ERR_LIMIT, "layer \"%s\": the batch has more than 2^56 elements",
                               SBN_PRINTABLE(layer->name));
        room /= size ? size : 1;
        tensors->sizes[axis_of(dim)] = size;
        tensors->count *= size;
    }
    return SBN_OK;
}

static void dense_strides(const syncbn_batch *batch, int64_t *strides)
{
    bool last = batch->layout == SYNCBN_CHANNELS_LAST;
    int64_t stride = last ? batch->sizes[1] : 1;
    strides[1] = 1;
    for (int dim = batch->dims - 1; dim >= 0; dim--) {
        if (dim == 1 && last)
            continue;
        strides[dim] = stride;
        stride *= batch->sizes[dim];
    }
}

static sbn_status check_aligned(const syncbn_layer *layer, const char *name, const void *data,
                                enum sbn_dtype dtype)
{
    if ((uintptr_t)data & (sbn_dtype_size(dtype) - 1))
        return bad_argument(layer, "%s is not aligned to its elements of %d bytes", name,
                            sbn_dtype_size(dtype));
    return SBN_OK;
}

/* A stride that is never taken may be anything. */
static sbn_status describe_stride(int64_t *out, const syncbn_layer *layer, const char *name,
                                  int dim, int64_t size, int64_t stride)
{
    *out = size > 1 ? stride : 1;
    int64_t reach;
    if (__builtin_mul_overflow(*out, size, &reach) || reach > MOST_ELEMENTS ||
        reach < -MOST_ELEMENTS)
        return bad_argument(layer, "stride %d of %s is %" PRId64 ", which reaches past all memory",
                            dim, name, stride);
    return SBN_OK;
}

static sbn_status describe_mask(struct sbn_tensors *tensors, const syncbn_layer *layer,
                                const syncbn_input *mask)
{
    tensors->mask.data = (void *)mask->data;
    int64_t dense = 1;
    for (int axis = tensors->axes - 1; axis >= 0; dense *= tensors->sizes[axis--])
        if (describe_stride(&tensors->mask.strides[axis], layer, "the mask", axis,
                            tensors->sizes[axis], mask->strides ? mask->strides[axis] : dense))
            return SBN_ERR_ARGUMENT;
    return SBN_OK;
}

static sbn_status describe_view(struct sbn_tensors *tensors, enum sbn_role role,
                                const syncbn_layer *layer, const syncbn_batch *batch,
                                const struct tensor_argument *tensor, const int64_t *dense)
{
    if (!tensor->data)
        return tensor->required
                   ? bad_argument(layer, "%s is NULL, and the batch is not empty", tensor->name)
                   : SBN_OK;
    struct sbn_view *view = &tensors->views[role];
    view->data = (void *)tensor->data;
    const int64_t *strides = tensor->strides ? tensor->strides : dense;
    for (int dim = 0; dim < batch->dims; dim++) {
        int64_t *stride = dim == 1 ? &view->channel_stride : &view->strides[axis_of(dim)];
        if (describe_stride(stride, layer, tensor->name, dim, batch->sizes[dim], strides[dim]))
            return SBN_ERR_ARGUMENT;
        if (*stride == 0 && role >= SBN_RESULT)
            return bad_argument(layer, "stride %d of %s is 0, so its elements overlap", dim,
                                tensor->name);
    }
    return check_aligned(layer, tensor->name, tensor->data, tensors->dtype);
}

static sbn_status describe_tensors(struct sbn_tensors *tensors, const syncbn_layer *layer,
                                   const syncbn_batch *batch,
                                   const struct tensor_argument arguments[SBN_ROLES],
                                   const syncbn_fusion *fusion)
{
    sbn_status status = describe_shape(tensors, layer, batch);
    if (status)
        return status;
    int64_t dense[SYNCBN_MAX_DIMS];
    dense_strides(batch, dense);
    for (int role = 0; role < SBN_ROLES && tensors->count > 0; role++) {
        status = describe_view(tensors, role, layer, batch, &arguments[role], dense);
        if (status)
            return status;
    }
    if (fusion && fusion->mask.data && tensors->count > 0 &&
        describe_mask(tensors, layer, &fusion->mask))
        return SBN_ERR_ARGUMENT;
    sbn_arrange(tensors);
    return SBN_OK;
}

static sbn_status check_settings(const syncbn_layer *layer, const double *saved)
{
    if ((layer->parameter_dtype && !is_dtype(layer->parameter_dtype)) ||
        (layer->running_dtype && !is_dtype(layer->running_dtype)))
        return bad_argument(
            layer,
            "parameter_dtype is %d and running_dtype is %d; each must be 0 or a syncbn_dtype",
            layer->parameter_dtype, layer->running_dtype);
    if (!layer->running_mean != !layer->running_var)
        return bad_argument(layer, "only one of running_mean and running_var is NULL");
    if (!layer->training)
        return layer->running_mean ? SBN_OK
                                   : bad_argument(layer, "eval needs running_mean and running_var");
    if (!saved)
        return bad_argument(layer, "saved is NULL; training needs room for 2 doubles a channel");
    if (layer->momentum != SYNCBN_CUMULATIVE && !(layer->momentum >= 0 && layer->momentum <= 1))
        return bad_argument(layer,
                            "the momentum is %g; it must be from 0 to 1, or SYNCBN_CUMULATIVE",
                            layer->momentum);
    if (layer->momentum == SYNCBN_CUMULATIVE && layer->running_mean && !layer->num_batches_tracked)
        return bad_argument(layer, "SYNCBN_CUMULATIVE needs num_batches_tracked");
    return SBN_OK;
}

static sbn_status describe_parameters(struct sbn_layer *out, const syncbn_layer *layer)
{
    enum sbn_dtype usual = out->tensors.dtype == SBN_FLOAT64 ? SBN_FLOAT64 : SBN_FLOAT32;
    out->parameter_dtype = layer->parameter_dtype ? (enum sbn_dtype)layer->parameter_dtype : usual;
    out->running_dtype =
        layer->running_dtype ? (enum sbn_dtype)layer->running_dtype : out->parameter_dtype;
    out->training = layer->training;
    out->saved = layer->training ? out->saved : NULL;
    out->eps = layer->eps;
    out->momentum = layer->momentum;
    out->weight = layer->weight;
    out->bias = layer->bias;
    out->running_mean = layer->running_mean;
    out->running_variance = layer->running_var;
    out->batches = layer->num_batches_tracked;
    if (check_aligned(layer, "weight", out->weight, out->parameter_dtype) ||
        check_aligned(layer, "bias", out->bias, out->parameter_dtype) ||
        check_aligned(layer, "grad_weight", out->grad_weight, out->parameter_dtype) ||
        check_aligned(layer, "grad_bias", out->grad_bias, out->parameter_dtype) ||
        check_aligned(layer, "saved", out->saved, SBN_FLOAT64) ||
        check_aligned(layer, "running_mean", out->running_mean, out->running_dtype) ||
        check_aligned(layer, "running_var", out->running_variance, out->running_dtype))
        return SBN_ERR_ARGUMENT;
    return SBN_OK;
}

static sbn_status describe_earlier(struct sbn_layer *out, const syncbn_layer *layer,
                                   const syncbn_layer *earlier)
{
    if (!earlier->running_mean != !layer->running_mean ||
        !earlier->running_var != !layer->running_var ||
        !earlier->num_batches_tracked != !layer->num_batches_tracked ||
        earlier->channels != layer->channels || earlier->running_dtype != layer->running_dtype)
        return bad_argument(layer, "the earlier layer must have the same arrays of running "
                                   "statistics, with the same channels and running_dtype");
    out->earlier.mean = earlier->running_mean;
    out->earlier.variance = earlier->running_var;
    out->earlier.batches = earlier->num_batches_tracked;
    if (check_aligned(layer, "the earlier running_mean", out->earlier.mean, out->running_dtype))
        return SBN_ERR_ARGUMENT;
    return check_aligned(layer, "the earlier running_var", out->earlier.variance,
                         out->running_dtype);
}

static sbn_status describe_extras(struct sbn_layer *out, const syncbn_layer *layer,
                                  const syncbn_fusion *fusion)
{
    if (!layer->training && (fusion->coefficients || fusion->earlier))
        return bad_argument(layer, "%s is set, but only training has that",
                            fusion->earlier ? "earlier" : "coefficients");
    if (layer->training && out->tensors.mask.data) {
        out->saved_valid = fusion->valid;
        if (!fusion->valid)
            return bad_argument(layer, "valid is NULL; a mask in training needs room for 1 double");
    }
    out->coefficients = fusion->coefficients;
    out->saved_parameters = layer->training ? fusion->parameters : NULL;
    if (fusion->earlier && !out->backward && describe_earlier(out, layer, fusion->earlier))
        return SBN_ERR_ARGUMENT;
    if (check_aligned(layer, "valid", out->saved_valid, SBN_FLOAT64) ||
        check_aligned(layer, "parameters", out->saved_parameters, SBN_FLOAT64))
        return SBN_ERR_ARGUMENT;
    return check_aligned(layer, "coefficients", out->coefficients,
                         sbn_arithmetic(out->tensors.dtype));
}

void sbn_count_values(struct sbn_layer_call *call, int64_t valid)
{
    call->layer.valid = valid;
    call->request.count = valid;
    call->request.arrays = valid == 0 ? 0 : call->layer.backward ? 2 : 3;
}

/* `call->layer` holds what is particular to the direction. */
static sbn_status describe_call(struct sbn_layer_call *call, const syncbn_layer *layer,
                                const syncbn_batch *batch,
                                const struct tensor_argument arguments[SBN_ROLES],
                                const syncbn_fusion *fusion)
{
    if (describe_tensors(&call->layer.tensors, layer, batch, arguments, fusion) ||
        check_settings(layer, call->layer.saved) || describe_parameters(&call->layer, layer) ||
        (fusion && describe_extras(&call->layer, layer, fusion)))
        return sbn_thread_error()->status;
    sbn_count_values(call, call->layer.tensors.count);
    call->device = batch->device;
    call->stream = batch->stream;
    call->cpu.threads = (struct sbn_threads){batch->threads, batch->run_on_threads};
    return SBN_OK;
}

/* The request comes first, since later errors quote the layer's name. */
static sbn_status begin_call(struct sbn_layer_call *call, enum sbn_operation operation,
                             const syncbn_layer *layer, const void *batch, const void *args)
{
    if (!layer || !batch)
        return client_fail(SBN_ERR_ARGUMENT, "the %s is NULL", layer ? "batch" : "layer");
    if (!args)
        return client_fail(SBN_ERR_ARGUMENT, "the layer's arguments are NULL");
    return sbn_make_request(&call->request, operation, layer->name, layer->channels, layer->eps);
}

/* Without a fusion, the layer's own `relu` counts. */
static sbn_status describe_activation(struct sbn_activation *out, const syncbn_layer *layer,
                                      const syncbn_fusion *fusion)
{
    static const uint64_t zeros[sizeof fusion->reserved / sizeof *fusion->reserved];
    *out = (struct sbn_activation){layer->relu ? SBN_RELU : SBN_IDENTITY, 0};
    if (!fusion)
        return SBN_OK;
    if (layer->relu)
        return bad_argument(layer, "relu is set; a fused call takes the fusion's activation");
    if ((unsigned)fusion->activation > SYNCBN_HARDSWISH)
        return bad_argument(layer, "the activation is %d, which is no syncbn_activation",
                            fusion->activation);
    if (memcmp(fusion->reserved, zeros, sizeof zeros) != 0)
        return bad_argument(layer, "the fusion's reserved words are not zero");
    out->kind = (enum sbn_activation_kind)fusion->activation;
    if (out->kind != SBN_LEAKY_RELU)
        return SBN_OK;
    out->negative_slope = fusion->negative_slope;
    return out->negative_slope >= 0 && out->negative_slope <= FLT_MAX
               ? SBN_OK
               : bad_argument(layer, "the negative slope is %g; it must be finite and not negative",
                              out->negative_slope);
}

sbn_status sbn_describe_forward(struct sbn_layer_call *call, const syncbn_layer *layer,
                                const syncbn_batch *batch, const syncbn_forward_args *args,
                                const syncbn_fusion *fusion)
{
    if (begin_call(call, SBN_OP_MOMENTS, layer, batch, args))
        return sbn_thread_error()->status;
    call->layer =
        (struct sbn_layer){.saved = args->saved, .ignores_empty = fusion && fusion->ignores_empty};
    if (describe_activation(&call->layer.activation, layer, fusion))
        return SBN_ERR_ARGUMENT;
    if (fusion && args->residual.data)
        return bad_argument(layer, "a fused call takes its residual from the fusion");
    const syncbn_input *residual = fusion ? &fusion->residual : &args->residual;
    const struct tensor_argument arguments[SBN_ROLES] = {
        [SBN_X] = {"x", args->x.data, args->x.strides, true},
        [SBN_ADDEND] = {"residual", residual->data, residual->strides, false},
        [SBN_RESULT] = {"y", args->y.data, args->y.strides, !fusion || !layer->training},
    };
    sbn_status status = describe_call(call, layer, batch, arguments, fusion);
    call->request.wants_backward = args->wants_backward;
    return status;
}

static struct tensor_argument choose_gate(struct sbn_layer *out, const syncbn_backward_args *args,
                                          const syncbn_fusion *fusion)
{
    if (out->activation.kind == SBN_IDENTITY)
        return (struct tensor_argument){0};
    out->gate_is_output =
        !fusion || (args->y.data && sbn_is_piecewise_linear(out->activation.kind));
    if (out->gate_is_output)
        return (struct tensor_argument){"y", args->y.data, args->y.strides, true};
    return (struct tensor_argument){"residual", fusion->residual.data, fusion->residual.strides,
                                    args->grad_residual.data != NULL};
}

sbn_status sbn_describe_backward(struct sbn_layer_call *call, const syncbn_layer *layer,
                                 const syncbn_batch *batch, const syncbn_backward_args *args,
                                 const syncbn_fusion *fusion)
{
    if (begin_call(call, SBN_OP_SUMS, layer, batch, args))
        return sbn_thread_error()->status;
    call->layer = (struct sbn_layer){.backward = true,
                                     .grad_weight = args->grad_weight,
                                     .grad_bias = args->grad_bias,
                                     .saved = (double *)args->saved};
    if (describe_activation(&call->layer.activation, layer, fusion))
        return SBN_ERR_ARGUMENT;
    const syncbn_input other = fusion ? fusion->other_grad_y : (syncbn_input){0};
    const struct tensor_argument arguments[SBN_ROLES] = {
        [SBN_X] = {"x", args->x.data, args->x.strides, true},
        [SBN_ADDEND] = {"grad_y", args->grad_y.data, args->grad_y.strides, true},
        [SBN_GATE] = choose_gate(&call->layer, args, fusion),
        [SBN_FORK] = {"other_grad_y", other.data, other.strides, false},
        [SBN_RESULT] = {"grad_x", args->grad_x.data, args->grad_x.strides, false},
        [SBN_GATED] = {"grad_residual", args->grad_residual.data, args->grad_residual.strides,
                       false},
    };
    return describe_call(call, layer, batch, arguments, fusion);
}
