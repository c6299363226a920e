/* The kernels as their definitions read: one value at a time, in fp64, for any strides. */
#include "kernels/cpu/variants.h"

static int64_t index_of(const struct sbn_tensors *tensors, enum sbn_role role, int channel,
                        int64_t position)
{
    return channel * tensors->views[role].channel_stride + sbn_offset(tensors, role, position);
}

static double get(const struct sbn_tensors *tensors, enum sbn_role role, int channel,
                  int64_t position)
{
    const void *data = tensors->views[role].data;
    return data ? sbn_get(tensors->dtype, data, index_of(tensors, role, channel, position)) : 0;
}

static void set(const struct sbn_tensors *tensors, enum sbn_role role, int channel,
                int64_t position, double value)
{
    void *data = tensors->views[role].data;
    if (data)
        sbn_set(tensors->dtype, data, index_of(tensors, role, channel, position), value);
}

static double coefficient(const struct sbn_tile *tile, enum sbn_coefficient which, int channel)
{
    return sbn_get(sbn_arithmetic(tile->tensors.dtype), sbn_entries(tile, which), channel);
}

static double deviation(const struct sbn_tile *tile, int channel, int64_t position)
{
    return get(&tile->tensors, SBN_X, channel, position) - coefficient(tile, SBN_CENTER, channel);
}

static double activation_input(const struct sbn_tile *tile, enum sbn_role residual, int channel,
                               int64_t position)
{
    return deviation(tile, channel, position) * coefficient(tile, SBN_SCALE, channel) +
           coefficient(tile, SBN_OFFSET, channel) +
           get(&tile->tensors, residual, channel, position);
}

static double output_gradient(const struct sbn_tensors *tensors, int channel, int64_t position)
{
    union {
        double wide;
        float single;
        uint16_t half;
    } rounded;
    sbn_set(tensors->dtype, &rounded, 0,
            get(tensors, SBN_ADDEND, channel, position) +
                get(tensors, SBN_FORK, channel, position));
    return sbn_get(tensors->dtype, &rounded, 0);
}

static double gated_gradient(const struct sbn_tile *tile, int channel, int64_t position)
{
    double u = sbn_recomputes(tile->layer) ? activation_input(tile, SBN_GATE, channel, position)
                                           : get(&tile->tensors, SBN_GATE, channel, position);
    return sbn_activation_gradient(tile->layer->activation, u,
                                   output_gradient(&tile->tensors, channel, position));
}

static void reduce(const struct sbn_tile *tile)
{
    const bool stores = tile->tensors.views[SBN_GATED].data;
    for (int channel = 0; channel < tile->tensors.channels; channel++) {
        for (int64_t position = 0; position < tile->tensors.count; position++) {
            if (!sbn_is_valid(&tile->tensors, position)) {
                set(&tile->tensors, SBN_GATED, channel, position, 0);
                continue;
            }
            double d = deviation(tile, channel, position);
            double term = tile->layer->backward ? gated_gradient(tile, channel, position) : d;
            set(&tile->tensors, SBN_GATED, channel, position, term);
            tile->sum[channel] += term;
            tile->dot[channel] += term * d;
            /* The other variants come here with sums that are not finite, as when training has
             * diverged. Nothing can change a NaN. */
            if (!stores && isnan(tile->sum[channel]))
                break;
        }
    }
}

static void transform_value(const struct sbn_tile *tile, int channel, int64_t position)
{
    if (!sbn_is_valid(&tile->tensors, position)) {
        set(&tile->tensors, SBN_RESULT, channel, position, 0);
        set(&tile->tensors, SBN_GATED, channel, position, 0);
        return;
    }
    if (!tile->layer->backward) {
        double u = activation_input(tile, SBN_ADDEND, channel, position);
        set(&tile->tensors, SBN_RESULT, channel, position,
            sbn_activate(tile->layer->activation, u));
        return;
    }
    double gated = gated_gradient(tile, channel, position), result = gated;
    if (sbn_result_has_x(tile->layer))
        result +=
            deviation(tile, channel, position) * coefficient(tile, SBN_GRADIENT_SCALE, channel) +
            coefficient(tile, SBN_GRADIENT_OFFSET, channel);
    result *= coefficient(tile, SBN_GRADIENT_GAIN, channel);
    set(&tile->tensors, SBN_RESULT, channel, position, result);
    set(&tile->tensors, SBN_GATED, channel, position, gated);
}

static void transform(const struct sbn_tile *tile)
{
    for (int channel = 0; channel < tile->tensors.channels; channel++)
        for (int64_t position = 0; position < tile->tensors.count; position++)
            transform_value(tile, channel, position);
}

const struct sbn_cpu_kernels sbn_reference_kernels = {reduce, transform};
