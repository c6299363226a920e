#include "kernels/cpu/channels.h"

#include "proto/util/vectors.h"

INLINE void store_shifts(enum sbn_dtype dtype, const struct sbn_tensors *tensors,
                         double *restrict shift)
{
    const struct sbn_probes probes = sbn_choose_probes(tensors);
    struct sbn_tensors known = *tensors;
    known.dtype = dtype;
    for (int c = 0; c < known.channels; c++)
        shift[c] = sbn_shift(&known, &probes, c);
}

WIDEST_VECTORS static void choose_shifts(const struct sbn_tensors *tensors, double *shift)
{
    WITH_DTYPE(tensors->dtype, store_shifts, tensors, shift);
}

void sbn_choose_shifts(const struct sbn_tensors *tensors, double *shift)
{
    choose_shifts(tensors, shift);
}

INLINE void store_statistics(const struct sbn_layer *layer, struct sbn_update update,
                             const double *mean, const double *invstd, const double *variance)
{
    for (int c = 0; c < layer->tensors.channels; c++) {
        layer->saved[c] = mean[c];
        layer->saved[layer->tensors.channels + c] = invstd[c];
        sbn_update_running(layer, update, c, mean[c], variance[c]);
    }
    for (int c = 0; sbn_saves_parameters(layer) && c < layer->tensors.channels; c++)
        sbn_save_parameters(layer, c);
}

WIDEST_VECTORS static void keep_statistics(const struct sbn_layer *layer, struct sbn_update update,
                                           const double *restrict mean,
                                           const double *restrict invstd,
                                           const double *restrict variance)
{
    SBN_WITH_KNOWN_TYPES(store_statistics, layer, update, mean, invstd, variance);
}

void sbn_start_from_earlier(const struct sbn_layer *layer)
{
    for (int c = 0; layer->earlier.mean && c < layer->tensors.channels; c++)
        sbn_copy_earlier(layer, c);
    if (layer->earlier.batches)
        *layer->batches = *layer->earlier.batches;
}

void sbn_keep_statistics(const struct sbn_layer *layer, uint64_t total_count, const double *mean,
                         const double *invstd, const double *variance)
{
    sbn_start_from_earlier(layer);
    int64_t batches = sbn_counts_batch(layer, total_count) ? (*layer->batches)++ : 0;
    keep_statistics(layer, sbn_update_of(layer, total_count, batches), mean, invstd, variance);
}

INLINE void store_gradients(const struct sbn_layer *layer, int first, int channels,
                            const double *sum, const double *dot)
{
    for (int c = 0; c < channels; c++)
        sbn_store_parameter_gradients(layer, first + c, layer->valid > 0,
                                      (struct sbn_sums){sum[c], dot[c]});
}

void sbn_keep_parameter_gradients(const struct sbn_layer *layer, int first, int channels,
                                  const double *sum, const double *dot)
{
    SBN_WITH_KNOWN_TYPES(store_gradients, layer, first, channels, sum, dot);
}

INLINE struct sbn_sums means_of(struct sbn_totals totals, int channel)
{
    if (totals.per_value == 0)
        return (struct sbn_sums){0, 0};
    return (struct sbn_sums){totals.sum[channel] * totals.per_value,
                             totals.dot[channel] * totals.per_value};
}

INLINE void store_coefficients(const struct sbn_layer *layer, struct sbn_totals totals)
{
    for (int c = 0; c < layer->tensors.channels; c++)
        sbn_store_coefficients(layer, c, means_of(totals, c));
}

void sbn_keep_coefficients(const struct sbn_layer *layer, struct sbn_totals totals)
{
    SBN_WITH_KNOWN_TYPES(store_coefficients, layer, totals);
}

INLINE void set_entry(struct sbn_table *table, enum sbn_dtype dtype, enum sbn_coefficient which,
                      int channel, double value)
{
    if (dtype == SBN_FLOAT64)
        table->of[which].doubles[channel] = value;
    else
        table->of[which].floats[channel] = (float)value;
}

WIDEST_VECTORS static void fill_centers(struct sbn_table *restrict table, enum sbn_dtype dtype,
                                        int channels, const double *shift)
{
    for (int c = 0; c < channels; c++)
        set_entry(table, dtype, SBN_CENTER, c, shift[c]);
}

void sbn_fill_for_moments(struct sbn_table *table, enum sbn_dtype dtype, int channels,
                          const double *shift)
{
    table->first = table->last = SBN_CENTER;
    fill_centers(table, dtype, channels, shift);
    sbn_pad_table(table, dtype, channels);
}

INLINE void fill_normalization(const struct sbn_layer *layer, int first, int channels,
                               struct sbn_table *restrict table)
{
    const enum sbn_dtype dtype = layer->tensors.dtype;
    for (int c = 0; c < channels; c++) {
        struct sbn_affine affine = sbn_normalization(layer, sbn_load_channel(layer, first + c));
        set_entry(table, dtype, SBN_CENTER, c, affine.center);
        set_entry(table, dtype, SBN_SCALE, c, affine.scale);
        set_entry(table, dtype, SBN_OFFSET, c, affine.offset);
    }
}

INLINE void fill_gradient(const struct sbn_layer *layer, int first, int channels,
                          struct sbn_totals totals, struct sbn_table *restrict table)
{
    const enum sbn_dtype dtype = layer->tensors.dtype;
    for (int c = 0; c < channels; c++) {
        struct sbn_affine affine =
            sbn_affine_of(layer, sbn_load_channel(layer, first + c), means_of(totals, first + c));
        set_entry(table, dtype, SBN_CENTER, c, affine.center);
        set_entry(table, dtype, SBN_GRADIENT_SCALE, c, affine.scale);
        set_entry(table, dtype, SBN_GRADIENT_OFFSET, c, affine.offset);
        set_entry(table, dtype, SBN_GRADIENT_GAIN, c, affine.gain);
    }
}

/* In eval the gradient has no center, so the normalization comes second. */
WIDEST_VECTORS static void fill(struct sbn_table *table, const struct sbn_layer *layer, int first,
                                int channels, struct sbn_totals totals)
{
    if (table->last > SBN_CENTER)
        SBN_WITH_KNOWN_TYPES(fill_gradient, layer, first, channels, totals, table);
    if (table->last == SBN_CENTER || table->first < SBN_CENTER)
        SBN_WITH_KNOWN_TYPES(fill_normalization, layer, first, channels, table);
    sbn_pad_table(table, layer->tensors.dtype, channels);
}

void sbn_fill_for_sums(struct sbn_table *table, const struct sbn_layer *layer, int first,
                       int channels)
{
    table->first = sbn_recomputes(layer) ? SBN_SCALE : SBN_CENTER;
    table->last = SBN_CENTER;
    fill(table, layer, first, channels, (struct sbn_totals){0});
}

void sbn_fill_for_transform(struct sbn_table *table, const struct sbn_layer *layer, int first,
                            int channels, struct sbn_totals totals)
{
    table->first = !layer->backward || sbn_recomputes(layer) ? SBN_SCALE : SBN_CENTER;
    table->last = layer->backward ? SBN_GRADIENT_GAIN : SBN_CENTER;
    fill(table, layer, first, channels, totals);
}

WIDEST_VECTORS static void center_dots(const struct sbn_layer *layer, int first, int channels,
                                       const double *sum, double *restrict dot)
{
    for (int c = 0; c < channels; c++) {
        double mean = sbn_mean(layer, first + c), rest = mean - (float)mean;
        dot[c] -= rest * sum[c];
    }
}

void sbn_center_dots(const struct sbn_layer *layer, int first, int channels, const double *sum,
                     double *dot)
{
    if (layer->tensors.dtype != SBN_FLOAT64 && layer->valid > 0)
        center_dots(layer, first, channels, sum, dot);
}

/* Without branches, so that a loop over these is vectorized. */
INLINE bool is_out_of_range(const struct sbn_layer *layer, struct sbn_sums sums)
{
    /* Products that underflow matter only beside an eps that is as small. */
    double least = layer->eps < 0x1p-80 ? 0x1p-110 * (double)layer->valid : 0;
    double size = fabs(sums.sum) + fabs(sums.dot);
    /* Dead channels are common, and so are the layers before a weight that starts at zero. */
    int has_no_gradient = (int)layer->backward & (int)(size == 0);
    return !((int)(size <= DBL_MAX) & ((int)(fabs(sums.dot) >= least) | has_no_gradient));
}

/* The rounding errors of the sums reach the variance multiplied by dot / (count variance). Up to 6
 * is allowed, which a median of three normal values passes once in a thousand times. */
INLINE bool has_far_shift(const struct sbn_layer *layer, struct sbn_sums sums)
{
    return (int)!layer->backward &
           (int)(6 * sums.sum * sums.sum > 5 * (double)layer->valid * sums.dot);
}

WIDEST_VECTORS static bool has_flaws(const struct sbn_layer *layer, int channels, const double *sum,
                                     const double *dot)
{
    int64_t flaws = 0;
    for (int c = 0; c < channels; c++) {
        struct sbn_sums sums = {sum[c], dot[c]};
        flaws |= (int64_t)is_out_of_range(layer, sums) | (int64_t)has_far_shift(layer, sums);
    }
    return flaws;
}

bool sbn_has_flaws(const struct sbn_layer *layer, int channels, const double *sum,
                   const double *dot)
{
    return layer->tensors.dtype != SBN_FLOAT64 && layer->valid > 0 &&
           has_flaws(layer, channels, sum, dot);
}

enum sbn_flaw sbn_flaw_of(const struct sbn_layer *layer, struct sbn_sums sums)
{
    if (is_out_of_range(layer, sums))
        return SBN_OUT_OF_RANGE;
    return has_far_shift(layer, sums) ? SBN_FAR_SHIFT : SBN_NO_FLAW;
}
