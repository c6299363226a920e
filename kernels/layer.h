/* One call of a layer, and the arithmetic for each channel that the CPU and the GPU share.
 *
 * A call makes up to two passes over its tensors, with an exchange between them:
 *
 *              reduce                                 transform
 *   forward    sum(x - shift), sum((x - shift)^2)     normalize
 *   backward   sum(dy), sum(dy (x - mean))            input gradient
 */
#pragma once

#include "kernels/tensors.h"

#include <math.h>

/* Pointers may be NULL unless the call needs them. */
struct sbn_layer {
    struct sbn_tensors tensors;
    bool backward;
    bool training;
    bool relu; /* forward only; backward has a gate */
    double eps;
    double momentum; /* negative for a cumulative average */

    enum sbn_dtype parameter_dtype;
    const void *weight, *bias;
    void *grad_weight, *grad_bias;

    enum sbn_dtype running_dtype;
    void *running_mean, *running_variance;
    int64_t *batches;

    double *saved; /* in training: every channel's mean, then every channel's invstd */
};

/* result = ((x - center) * scale + offset + addend) * gain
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

/* In eval the input gradient does not depend on x, and an infinite x must not reach it. */
SBN_INLINE bool sbn_transform_reads_x(const struct sbn_layer *layer)
{
    return layer->training || !layer->backward;
}

SBN_INLINE double sbn_mean(const struct sbn_layer *layer, int channel)
{
    return layer->training ? layer->saved[channel]
                           : sbn_get(layer->running_dtype, layer->running_mean, channel);
}

SBN_INLINE double sbn_invstd(const struct sbn_layer *layer, int channel)
{
    if (layer->training)
        return layer->saved[layer->tensors.channels + channel];
    return 1 / sqrt(sbn_get(layer->running_dtype, layer->running_variance, channel) + layer->eps);
}

/* `means` are the group's backward sums over its count. Only backward in training uses them. */
SBN_INLINE struct sbn_affine sbn_affine_of(const struct sbn_layer *layer, int channel,
                                           struct sbn_sums means)
{
    double invstd = sbn_invstd(layer, channel);
    double weight = layer->weight ? sbn_get(layer->parameter_dtype, layer->weight, channel) : 1;
    struct sbn_affine affine = {0, 0, 0, weight * invstd};
    if (!sbn_transform_reads_x(layer))
        return affine;
    if (layer->backward) {
        affine.scale = -means.dot * invstd * invstd;
        affine.offset = -means.sum;
    } else {
        affine.scale = affine.gain;
        affine.offset = layer->bias ? sbn_get(layer->parameter_dtype, layer->bias, channel) : 0;
        affine.gain = 1;
    }
    double mean = sbn_mean(layer, channel);
    affine.center = layer->tensors.dtype == SBN_FLOAT64 ? mean : (double)(float)mean;
    affine.offset -= (mean - affine.center) * affine.scale;
    return affine;
}

SBN_INLINE void sbn_store_parameter_gradients(const struct sbn_layer *layer, int channel,
                                              struct sbn_sums local)
{
    if (layer->grad_weight)
        sbn_set(layer->parameter_dtype, layer->grad_weight, channel,
                layer->tensors.count ? local.dot * sbn_invstd(layer, channel) : 0);
    if (layer->grad_bias)
        sbn_set(layer->parameter_dtype, layer->grad_bias, channel, local.sum);
}

/* How one batch moves the running statistics. */
struct sbn_update {
    bool applies;
    double share;
    double unbias;
};

/* Call before `batches` advances. */
SBN_INLINE struct sbn_update sbn_update_of(const struct sbn_layer *layer, uint64_t total_count)
{
    struct sbn_update update = {layer->running_mean && total_count > 1, layer->momentum, 1};
    if (update.applies) {
        if (layer->momentum < 0)
            update.share = 1 / ((double)*layer->batches + 1);
        update.unbias = (double)total_count / (double)(total_count - 1);
    }
    return update;
}

SBN_INLINE void sbn_blend(enum sbn_dtype dtype, void *running, int channel, double share,
                          double value)
{
    sbn_set(dtype, running, channel,
            (1 - share) * sbn_get(dtype, running, channel) + share * value);
}

SBN_INLINE void sbn_store_statistics(const struct sbn_layer *layer, struct sbn_update update,
                                     int channel, double mean, double invstd, double variance)
{
    layer->saved[channel] = mean;
    layer->saved[layer->tensors.channels + channel] = invstd;
    /* One overflowed batch must not ruin the running statistics for good. */
    if (update.applies && isfinite(mean) && isfinite(variance)) {
        sbn_blend(layer->running_dtype, layer->running_mean, channel, update.share, mean);
        sbn_blend(layer->running_dtype, layer->running_variance, channel, update.share,
                  variance * update.unbias);
    }
}
