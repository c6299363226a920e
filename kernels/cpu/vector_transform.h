/* The transforming pass on vectors: normalize, and the input gradient. */
#pragma once

#include "kernels/cpu/vector.h"

/* The two common forms have loops of their own. The third looks at which tensors are there. */
enum form { X_ONLY, X_AND_ADDEND, ANY_FORM };

struct recipe {
    enum sbn_dtype dtype;
    enum form form;
    bool relu;
};

struct coefficients {
    words center, scale, offset, gain;
};

INLINE words apply_affine(enum sbn_dtype dtype, words x, struct coefficients k)
{
    if (dtype == SBN_FLOAT64)
        return (words)(((doubles)x - (doubles)k.center) * (doubles)k.scale + (doubles)k.offset);
    return (words)(((floats)x - (floats)k.center) * (floats)k.scale + (floats)k.offset);
}

INLINE words add_and_scale(enum sbn_dtype dtype, words a, words b, words gain)
{
    if (dtype == SBN_FLOAT64)
        return (words)(((doubles)a + (doubles)b) * (doubles)gain);
    return (words)(((floats)a + (floats)b) * (floats)gain);
}

INLINE void store_value(enum sbn_dtype dtype, char *array, int64_t index, int lanes, words value)
{
    store_bytes(array + index * sbn_dtype_size(dtype), narrow_value(dtype, value),
                lanes * sbn_dtype_size(dtype));
}

INLINE void transform_value(struct recipe recipe, const struct line *line, int64_t index, int lanes,
                            struct coefficients k)
{
    const enum sbn_dtype dtype = recipe.dtype;
    const bool any = recipe.form == ANY_FORM;
    words result = {0};
    if (!any || line->of[SBN_X])
        result = apply_affine(dtype, load_value(dtype, line->of[SBN_X], index, lanes), k);
    if (recipe.form == X_AND_ADDEND || (any && line->of[SBN_ADDEND])) {
        words addend = load_value(dtype, line->of[SBN_ADDEND], index, lanes);
        if (any && line->of[SBN_GATE])
            addend = gated(dtype, addend, load_value(dtype, line->of[SBN_GATE], index, lanes));
        if (any && line->of[SBN_GATED])
            store_value(dtype, line->of[SBN_GATED], index, lanes, addend);
        result = add_and_scale(dtype, result, addend, k.gain);
    }
    if (any && recipe.relu)
        result = gated(dtype, result, result);
    if (!any || line->of[SBN_RESULT])
        store_value(dtype, line->of[SBN_RESULT], index, lanes, result);
}

INLINE words broadcast(enum sbn_dtype dtype, double value)
{
    return dtype == SBN_FLOAT64 ? (words)(value - (doubles){0})
                                : (words)((float)value - (floats){0});
}

INLINE void transform_planes(struct recipe recipe, const struct sbn_tensors *tensors,
                             const struct sbn_affine *affine)
{
    const enum sbn_dtype dtype = recipe.dtype;
    const int lanes = value_lanes(dtype);
    const int64_t length = tensors->sizes[0];
    for (int64_t plane = 0; plane < tensors->sizes[1]; plane++) {
        for (int channel = 0; channel < tensors->channels; channel++) {
            const struct sbn_affine *a = &affine[channel];
            struct coefficients k = {broadcast(dtype, a->center), broadcast(dtype, a->scale),
                                     broadcast(dtype, a->offset), broadcast(dtype, a->gain)};
            struct line line = line_at(tensors, dtype, channel, 1, plane);
            int64_t i = 0;
            for (; i + lanes <= length; i += lanes)
                transform_value(recipe, &line, i, lanes, k);
            if (i < length)
                transform_value(recipe, &line, i, (int)(length - i), k);
        }
    }
}

union column_values {
    float narrow[SBN_CPU_TILE];
    double wide[SBN_CPU_TILE];
    words vectors[SBN_CPU_TILE / DOUBLE_LANES];
};

struct column_coefficients {
    union column_values center, scale, offset, gain;
};

INLINE void set_column(enum sbn_dtype dtype, union column_values *values, int column, double value)
{
    if (dtype == SBN_FLOAT64)
        values->wide[column] = value;
    else
        values->narrow[column] = (float)value;
}

INLINE struct coefficients coefficients_at(const struct column_coefficients *table, int vector)
{
    return (struct coefficients){table->center.vectors[vector], table->scale.vectors[vector],
                                 table->offset.vectors[vector], table->gain.vectors[vector]};
}

INLINE void transform_rows(struct recipe recipe, const struct sbn_tensors *tensors,
                           const struct sbn_affine *affine)
{
    const enum sbn_dtype dtype = recipe.dtype;
    const int lanes = value_lanes(dtype);
    const struct folding folding = fold_rows(tensors);
    struct column_coefficients table;
    /* On to the end of the last vector, so that no lane computes on garbage. */
    for (int column = 0, channel = 0; column < folding.columns || column % lanes; column++) {
        set_column(dtype, &table.center, column, affine[channel].center);
        set_column(dtype, &table.scale, column, affine[channel].scale);
        set_column(dtype, &table.offset, column, affine[channel].offset);
        set_column(dtype, &table.gain, column, affine[channel].gain);
        channel = channel + 1 < tensors->channels ? channel + 1 : 0;
    }
    for (int64_t row = 0; row * folding.fold < tensors->count; row++) {
        struct line line = line_at(tensors, dtype, 0, 0, row * folding.fold);
        int columns = row < folding.rows ? folding.columns : folding.last_columns;
        int column = 0, vector = 0;
        for (; column + lanes <= columns; column += lanes, vector++)
            transform_value(recipe, &line, column, lanes, coefficients_at(&table, vector));
        if (column < columns)
            transform_value(recipe, &line, column, columns - column,
                            coefficients_at(&table, vector));
    }
}

INLINE void transform_arranged(enum sbn_dtype dtype, enum form form,
                               const struct sbn_tensors *tensors, const struct sbn_affine *affine,
                               bool relu)
{
    struct recipe recipe = {dtype, form, relu};
    if (tensors->arrangement == SBN_ROWS)
        transform_rows(recipe, tensors, affine);
    else
        transform_planes(recipe, tensors, affine);
}

static void transform(const struct sbn_tensors *tensors, const struct sbn_affine *affine, bool relu)
{
    const struct sbn_view *views = tensors->views;
    if (relu || !views[SBN_X].data || views[SBN_GATE].data || views[SBN_GATED].data)
        WITH_DTYPE(tensors->dtype, transform_arranged, ANY_FORM, tensors, affine, relu);
    else if (views[SBN_ADDEND].data)
        WITH_DTYPE(tensors->dtype, transform_arranged, X_AND_ADDEND, tensors, affine, relu);
    else
        WITH_DTYPE(tensors->dtype, transform_arranged, X_ONLY, tensors, affine, relu);
}
