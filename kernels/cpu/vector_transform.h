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

INLINE void prefetch_row(struct recipe recipe, const struct line *row,
                         const struct lookahead *ahead, int64_t column)
{
#pragma GCC unroll 5
    for (int role = 0; role < SBN_ROLES; role++) {
        bool always = role == SBN_X || role == SBN_RESULT ||
                      (role == SBN_ADDEND && recipe.form == X_AND_ADDEND);
        if (recipe.form == ANY_FORM ? row->of[role] != NULL : always)
            prefetch(recipe.dtype, row, ahead, role, column);
    }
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
            for (; i + lanes <= length; i += lanes) {
                transform_value(recipe, &line, i, lanes, k);
                prefetch_row(recipe, &line, &along_planes, i);
            }
            if (i < length)
                transform_value(recipe, &line, i, (int)(length - i), k);
        }
    }
}

INLINE void set_lane(enum sbn_dtype dtype, words *vector, int lane, double value)
{
    float narrow = (float)value;
    if (dtype == SBN_FLOAT64)
        memcpy((char *)vector + lane * sizeof value, &value, sizeof value);
    else
        memcpy((char *)vector + lane * sizeof narrow, &narrow, sizeof narrow);
}

/* On its own, so that the compiler makes it a few permutations. */
INLINE void set_lanes(enum sbn_dtype dtype, struct coefficients *restrict to,
                      const struct sbn_affine *restrict affine)
{
    for (int lane = 0; lane < value_lanes(dtype); lane++) {
        set_lane(dtype, &to->center, lane, affine[lane].center);
        set_lane(dtype, &to->scale, lane, affine[lane].scale);
        set_lane(dtype, &to->offset, lane, affine[lane].offset);
        set_lane(dtype, &to->gain, lane, affine[lane].gain);
    }
}

static void fill_table(enum sbn_dtype dtype, const struct sbn_affine *affine, int channels,
                       int columns, struct coefficients *table)
{
    const int lanes = value_lanes(dtype);
    for (int column = 0; column < columns; column += lanes, table++) {
        const int first = column % channels;
        const struct sbn_affine *from = affine + first;
        struct sbn_affine wrapped[FLOAT_LANES];
        if (first + lanes > channels) {
            for (int lane = 0, channel = first; lane < lanes; lane++) {
                wrapped[lane] = affine[channel];
                channel = channel + 1 < channels ? channel + 1 : 0;
            }
            from = wrapped;
        }
        if (dtype == SBN_FLOAT64)
            set_lanes(SBN_FLOAT64, table, from);
        else
            set_lanes(SBN_FLOAT32, table, from);
    }
}

INLINE void transform_row_set(struct recipe recipe, const struct sbn_tensors *tensors,
                              const struct lookahead *ahead, int64_t first, int64_t step,
                              int row_count, int columns, const struct coefficients *table)
{
    const int lanes = value_lanes(recipe.dtype);
    struct line rows[2];
#pragma GCC unroll 4
    for (int row = 0; row < row_count; row++)
        rows[row] = line_at(tensors, recipe.dtype, 0, 0, first + row * step);
    int column = 0;
    for (; column + lanes <= columns; column += lanes, table++) {
        const struct coefficients k = *table;
#pragma GCC unroll 4
        for (int row = 0; row < row_count; row++) {
            transform_value(recipe, &rows[row], column, lanes, k);
            prefetch_row(recipe, &rows[row], ahead, column);
        }
    }
    for (int row = 0; row < row_count && column < columns; row++)
        transform_value(recipe, &rows[row], column, columns - column, *table);
}

INLINE void transform_rows(struct recipe recipe, const struct sbn_tensors *tensors,
                           const struct sbn_affine *affine)
{
    enum { WIDE = 512 };
    const struct folding folding = fold_rows(tensors);
    const struct lookahead ahead = look_ahead(tensors, recipe.dtype, folding);
    struct coefficients table[SBN_TILE_CHANNELS / DOUBLE_LANES];
    fill_table(recipe.dtype, affine, tensors->channels, folding.columns, table);
    /* A wide table does not stay in the L1 cache, so two rows share each load of it. */
    int64_t sets = recipe.form != ANY_FORM && folding.columns > WIDE ? folding.rows / 2 : 0;
    for (int64_t set = 0; set < sets; set++)
        transform_row_set(recipe, tensors, &ahead, set, sets, 2, folding.columns, table);
    for (int64_t row = 2 * sets; row * folding.fold < tensors->count; row++)
        transform_row_set(recipe, tensors, &ahead, row * folding.fold, 0, 1,
                          row < folding.rows ? folding.columns : folding.last_columns, table);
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
