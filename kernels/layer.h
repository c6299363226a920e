/* One call of a layer, and the arithmetic for each channel that the CPU and the GPU share.
 *
 * A call makes up to two passes over its tensors, with an exchange between them:
 *
 *              reduce                                 transform
 *   forward    sum(x - shift), sum((x - shift)^2)     normalize
 *   backward   sum(dy), sum(dy (x - mean))            input gradient
 *
 * Forward ends with the residual and the activation. Backward first takes dy back through the
 * activation, in both passes, and that gated gradient is also the residual's.
 */
#pragma once

#include "kernels/activation.h"
#include "kernels/tensors.h"

#include <math.h>

/* Pointers may be NULL unless the call needs them. */
struct sbn_layer {
    struct sbn_tensors tensors;
    int64_t valid; /* the positions that the mask keeps, for the host's kernels */
    bool backward;
    bool training;
    bool ignores_empty; /* `batches` does not count a batch that is empty on all ranks */
    struct sbn_activation activation;
    bool gate_is_output; /* if not, a gate is the residual */
    double eps;
    double momentum; /* negative for a cumulative average */

    enum sbn_dtype parameter_dtype;
    const void *weight, *bias;
    void *grad_weight, *grad_bias;

    enum sbn_dtype running_dtype;
    void *running_mean, *running_variance;
    int64_t *batches;

    struct {
        const void *mean, *variance;
        const int64_t *batches;
    } earlier; /* if given, what the three above start from */

    double *saved;       /* every channel's mean, then every invstd; NULL for the running ones */
    double *saved_valid; /* with a mask in training: `valid`, which forward leaves for backward */
    double *saved_parameters; /* in training: forward's weights, and then its biases */
    void *coefficients; /* in training: each member of sbn_affine in turn, for every channel */
};

/* Coefficients have the precision of the arithmetic. */
SBN_INLINE enum sbn_dtype sbn_arithmetic(enum sbn_dtype dtype)
{
    return dtype == SBN_FLOAT64 ? SBN_FLOAT64 : SBN_FLOAT32;
}

/* result = ((x - center) * scale + offset + addend) * gain, before any activation
 *
 * Unless the tensors are fp64, `center` is the fp32 nearest to the mean, and the rest of the mean
 * is part of `offset`. That rest is at most one standard deviation, since x is fp32 too. */
struct sbn_affine {
    double center, scale, offset, gain;
};

struct sbn_sums {
    double sum, dot;
};

SBN_INLINE bool sbn_needs_reduce(const struct sbn_layer *layer)
{
    return layer->training || layer->grad_weight || layer->grad_bias;
}

SBN_INLINE bool sbn_needs_transform(const struct sbn_layer *layer)
{
    return layer->tensors.count > 0 &&
           (layer->tensors.views[SBN_RESULT].data || layer->tensors.views[SBN_GATED].data);
}

/* In eval the input gradient has no term in x, and an infinite x must not reach it. */
SBN_INLINE bool sbn_result_has_x(const struct sbn_layer *layer)
{
    return layer->training || !layer->backward;
}

/* Whether backward works out the activation's input again: x normalized, plus the gate if there is
 * one. It must do so with the operations of forward, so that both see the same side of a corner. */
SBN_INLINE bool sbn_recomputes(const struct sbn_layer *layer)
{
    return layer->backward && layer->activation.kind != SBN_IDENTITY && !layer->gate_is_output;
}

/* The first term lets SBN_WITH_KNOWN_TYPES leave the branch out. */
SBN_INLINE bool sbn_has_saved(const struct sbn_layer *layer)
{
    return layer->training || layer->saved;
}

SBN_INLINE double sbn_mean(const struct sbn_layer *layer, int channel)
{
    return sbn_has_saved(layer) ? layer->saved[channel]
                                : sbn_get(layer->running_dtype, layer->running_mean, channel);
}

SBN_INLINE double sbn_invstd(const struct sbn_layer *layer, int channel)
{
    if (sbn_has_saved(layer))
        return layer->saved[layer->tensors.channels + channel];
    return 1 / sqrt(sbn_get(layer->running_dtype, layer->running_variance, channel) + layer->eps);
}

struct sbn_channel {
    double mean, invstd, weight, bias; /* what forward has normalized with */
    double current_weight;             /* as in PyTorch, the input gradient takes this one */
};

SBN_INLINE bool sbn_saves_parameters(const struct sbn_layer *layer)
{
    return layer->saved_parameters && layer->training && !layer->backward;
}

/* The weights and the bias alone. */
SBN_INLINE struct sbn_channel sbn_load_parameters(const struct sbn_layer *layer, int channel)
{
    struct sbn_channel values = {0, 0, 1, 0, 1};
    if (layer->weight)
        values.weight = values.current_weight =
            sbn_get(layer->parameter_dtype, layer->weight, channel);
    if (layer->backward && !sbn_recomputes(layer))
        return values;
    if (layer->saved_parameters && !sbn_saves_parameters(layer)) {
        values.weight = layer->saved_parameters[channel];
        values.bias = layer->saved_parameters[layer->tensors.channels + channel];
    } else if (layer->bias) {
        values.bias = sbn_get(layer->parameter_dtype, layer->bias, channel);
    }
    return values;
}

SBN_INLINE void sbn_save_parameters(const struct sbn_layer *layer, int channel)
{
    const enum sbn_dtype dtype = layer->parameter_dtype;
    double *weights = layer->saved_parameters, *biases = weights + layer->tensors.channels;
    weights[channel] = layer->weight ? sbn_get(dtype, layer->weight, channel) : 1;
    biases[channel] = layer->bias ? sbn_get(dtype, layer->bias, channel) : 0;
}

/* Apart from the arithmetic, so that a GPU has these loads in flight together. */
SBN_INLINE struct sbn_channel sbn_load_channel(const struct sbn_layer *layer, int channel)
{
    double mean = sbn_mean(layer, channel), invstd = sbn_invstd(layer, channel);
    struct sbn_channel values = sbn_load_parameters(layer, channel);
    values.mean = mean;
    values.invstd = invstd;
    return values;
}

SBN_INLINE struct sbn_affine sbn_about_mean(const struct sbn_layer *layer, double mean,
                                            struct sbn_affine affine)
{
    affine.center = layer->tensors.dtype == SBN_FLOAT64 ? mean : (double)(float)mean;
    affine.offset -= (mean - affine.center) * affine.scale;
    return affine;
}

/* What forward applies. */
SBN_INLINE struct sbn_affine sbn_normalization(const struct sbn_layer *layer,
                                               struct sbn_channel channel)
{
    struct sbn_affine affine = {0, channel.weight * channel.invstd, channel.bias, 1};
    return sbn_about_mean(layer, channel.mean, affine);
}

/* `means` are the group's backward sums over its count. Only backward in training uses them. */
SBN_INLINE struct sbn_affine sbn_affine_of(const struct sbn_layer *layer,
                                           struct sbn_channel channel, struct sbn_sums means)
{
    if (!layer->backward)
        return sbn_normalization(layer, channel);
    struct sbn_affine affine = {0, 0, 0, channel.current_weight * channel.invstd};
    if (!layer->training)
        return affine;
    affine.scale = -means.dot * channel.invstd * channel.invstd;
    affine.offset = -means.sum;
    return sbn_about_mean(layer, channel.mean, affine);
}

/* Where the caller wants the residual's gradient, the reduction may store it. The transform then
 * reads that in place of dy, the fork and the gate, which saves passes. An output that is also an
 * input must wait for the transform, though, and so must a gradient that 16 bits would round. */
SBN_INLINE bool sbn_can_gate_once(const struct sbn_layer *layer)
{
    const struct sbn_view *views = layer->tensors.views;
    const void *gated = views[SBN_GATED].data;
    enum sbn_activation_kind kind = layer->activation.kind;
    bool is_exact = kind == SBN_IDENTITY || kind == SBN_RELU || kind == SBN_RELU6 ||
                    sbn_dtype_size(layer->tensors.dtype) > 2;
    bool is_apart = true;
    for (int role = 0; role < SBN_RESULT; role++)
        is_apart = is_apart && gated != views[role].data;
    return gated && (kind != SBN_IDENTITY || views[SBN_FORK].data) && is_exact &&
           sbn_needs_reduce(layer) && is_apart;
}

/* The transform that is left when the reduction has stored the gated gradient. */
SBN_INLINE struct sbn_layer sbn_after_gating(const struct sbn_layer *layer)
{
    struct sbn_layer rest = *layer;
    struct sbn_view *views = rest.tensors.views;
    views[SBN_ADDEND] = views[SBN_GATED];
    views[SBN_GATE].data = views[SBN_FORK].data = views[SBN_GATED].data = NULL;
    rest.activation.kind = SBN_IDENTITY;
    return rest;
}

SBN_INLINE void sbn_store_coefficients(const struct sbn_layer *layer, int channel,
                                       struct sbn_sums means)
{
    const struct sbn_affine affine = sbn_affine_of(layer, sbn_load_channel(layer, channel), means);
    const enum sbn_dtype dtype = sbn_arithmetic(layer->tensors.dtype);
    const int channels = layer->tensors.channels;
    sbn_set(dtype, layer->coefficients, channel, affine.center);
    sbn_set(dtype, layer->coefficients, channel + channels, affine.scale);
    sbn_set(dtype, layer->coefficients, channel + 2 * channels, affine.offset);
    sbn_set(dtype, layer->coefficients, channel + 3 * channels, affine.gain);
}

/* A rank that has no values has no gradients, though the invstd of an empty group is NaN. */
SBN_INLINE void sbn_store_parameter_gradients(const struct sbn_layer *layer, int channel,
                                              bool has_values, struct sbn_sums local)
{
    if (layer->grad_weight)
        sbn_set(layer->parameter_dtype, layer->grad_weight, channel,
                has_values ? local.dot * sbn_invstd(layer, channel) : 0);
    if (layer->grad_bias)
        sbn_set(layer->parameter_dtype, layer->grad_bias, channel, local.sum);
}

SBN_INLINE void sbn_copy_earlier(const struct sbn_layer *layer, int channel)
{
    const enum sbn_dtype dtype = layer->running_dtype;
    const double mean = sbn_get(dtype, layer->earlier.mean, channel);
    const double variance = sbn_get(dtype, layer->earlier.variance, channel);
    sbn_set(dtype, layer->running_mean, channel, mean);
    sbn_set(dtype, layer->running_variance, channel, variance);
}

/* The layer's counter before a forward pass. */
SBN_INLINE int64_t sbn_batches_before(const struct sbn_layer *layer)
{
    const int64_t *batches = layer->earlier.batches ? layer->earlier.batches : layer->batches;
    return batches && !layer->backward ? *batches : 0;
}

SBN_INLINE bool sbn_counts_batch(const struct sbn_layer *layer, uint64_t total_count)
{
    return layer->batches && (total_count > 0 || !layer->ignores_empty);
}

/* How one batch moves the running statistics. */
struct sbn_update {
    bool applies;
    double share;
    double unbias;
};

/* `batches` is the layer's counter before it advances. */
SBN_INLINE struct sbn_update sbn_update_of(const struct sbn_layer *layer, uint64_t total_count,
                                           int64_t batches)
{
    struct sbn_update update = {layer->running_mean && total_count > 1, layer->momentum, 1};
    if (update.applies) {
        if (layer->momentum < 0)
            update.share = 1 / ((double)batches + 1);
        update.unbias = (double)total_count / (double)(total_count - 1);
    }
    return update;
}

/* Every rank must get the same bits, so no compiler may fuse these multiplies and adds. */
SBN_INLINE void sbn_update_running(const struct sbn_layer *layer, struct sbn_update update,
                                   int channel, double mean, double variance)
{
    /* One overflowed batch must not ruin the running statistics for good. */
    if (!update.applies || !isfinite(mean) || !isfinite(variance))
        return;
    enum sbn_dtype dtype = layer->running_dtype;
    double old_mean = sbn_get(dtype, layer->running_mean, channel);
    double old_variance = sbn_get(dtype, layer->running_variance, channel);
    double kept = 1 - update.share;
    double new_mean = kept * old_mean + update.share * mean;
    double new_variance = kept * old_variance + update.share * (variance * update.unbias);
    sbn_set(dtype, layer->running_mean, channel, sbn_saturate(dtype, new_mean));
    sbn_set(dtype, layer->running_variance, channel, sbn_saturate(dtype, new_variance));
}

/* Calls function(layer, ...). For the usual layer, the compiler gets a copy of which it knows
 * enough to leave out the branches. A CPU then vectorizes the loop, and a GPU starts its loads
 * together. Backward has no running statistics. */
#define SBN_WITH_KNOWN_TYPES(function, layer, ...)                                                 \
    do {                                                                                           \
        struct sbn_layer known = *(layer);                                                         \
        if (known.training && known.weight && known.parameter_dtype == SBN_FLOAT32 &&              \
            (known.backward || known.running_dtype == SBN_FLOAT32) &&                              \
            known.tensors.dtype != SBN_FLOAT64) {                                                  \
            known.running_dtype = SBN_FLOAT32;                                                     \
            function(&known, __VA_ARGS__);                                                         \
        } else {                                                                                   \
            function(layer, __VA_ARGS__);                                                          \
        }                                                                                          \
    } while (0)
