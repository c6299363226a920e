/* The reducing pass on vectors. It widens every value and adds in fp64, which keeps up with memory
 * and leaves no input that can cancel or overflow. */
#pragma once

#include "kernels/cpu/vector.h"

enum reduction { MOMENTS, GRADIENT, GATED_GRADIENT };

/* One value's lanes as doubles. For fp64 the high half is unused. */
struct wide {
    doubles low, high;
};

struct wide_sums {
    struct wide sum, dot;
};

INLINE struct wide widen(enum sbn_dtype dtype, words value)
{
    if (dtype == SBN_FLOAT64)
        return (struct wide){(doubles)value, {0}};
    return (struct wide){widen_low((floats)value), widen_high((floats)value)};
}

INLINE doubles first_lanes(doubles values, int lanes)
{
    static const int64_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return (doubles)((longs)values &
                     ((longs)load_bytes((const char *)numbers, VECTOR_BYTES) < lanes));
}

INLINE void accumulate(enum sbn_dtype dtype, enum reduction kind, const struct line *line,
                       int64_t index, int lanes, struct wide center, struct wide_sums *sums)
{
    struct wide x = widen(dtype, load_value(dtype, line->of[SBN_X], index, lanes));
    struct wide deviation = {x.low - center.low, x.high - center.high};
    if (kind == MOMENTS && lanes < value_lanes(dtype))
        deviation = (struct wide){first_lanes(deviation.low, lanes),
                                  first_lanes(deviation.high, lanes - DOUBLE_LANES)};
    struct wide term = deviation;
    if (kind != MOMENTS) {
        words addend = load_value(dtype, line->of[SBN_ADDEND], index, lanes);
        if (kind == GATED_GRADIENT)
            addend = gated(dtype, addend, load_value(dtype, line->of[SBN_GATE], index, lanes));
        term = widen(dtype, addend);
    }
    sums->sum.low += term.low;
    sums->dot.low += term.low * deviation.low;
    if (dtype != SBN_FLOAT64) {
        sums->sum.high += term.high;
        sums->dot.high += term.high * deviation.high;
    }
}

INLINE void prefetch_inputs(enum sbn_dtype dtype, enum reduction kind, const struct line *line,
                            const struct lookahead *ahead, int64_t index)
{
    prefetch(dtype, line, ahead, SBN_X, index);
    if (kind != MOMENTS)
        prefetch(dtype, line, ahead, SBN_ADDEND, index);
    if (kind == GATED_GRADIENT)
        prefetch(dtype, line, ahead, SBN_GATE, index);
}

INLINE double total_of(struct wide a, struct wide b)
{
    return add_lanes((a.low + a.high) + (b.low + b.high));
}

INLINE struct sbn_sums reduce_plane(enum sbn_dtype dtype, enum reduction kind,
                                    const struct line *line, int64_t length, double center)
{
    const int lanes = value_lanes(dtype);
    struct wide centers = {center - (doubles){0}, center - (doubles){0}};
    /* Two sets, so that an addition need not wait for the one before. */
    struct wide_sums even = {0}, odd = {0};
    int64_t i = 0;
    for (; i + lanes + lanes <= length; i += lanes + lanes) {
        accumulate(dtype, kind, line, i, lanes, centers, &even);
        accumulate(dtype, kind, line, i + lanes, lanes, centers, &odd);
        prefetch_inputs(dtype, kind, line, &along_planes, i);
        if (sbn_dtype_size(dtype) > 2)
            prefetch_inputs(dtype, kind, line, &along_planes, i + lanes);
    }
    if (i + lanes <= length) {
        accumulate(dtype, kind, line, i, lanes, centers, &even);
        i += lanes;
    }
    if (i < length)
        accumulate(dtype, kind, line, i, (int)(length - i), centers, &odd);
    return (struct sbn_sums){total_of(even.sum, odd.sum), total_of(even.dot, odd.dot)};
}

INLINE void reduce_planes(enum sbn_dtype dtype, enum reduction kind,
                          const struct sbn_tensors *tensors, const double *center, double *sum,
                          double *dot)
{
    for (int64_t plane = 0; plane < tensors->sizes[1]; plane++) {
        for (int channel = 0; channel < tensors->channels; channel++) {
            struct line line = line_at(tensors, dtype, channel, 1, plane);
            struct sbn_sums sums =
                reduce_plane(dtype, kind, &line, tensors->sizes[0], center[channel]);
            sum[channel] += sums.sum;
            dot[channel] += sums.dot;
        }
    }
}

struct column_sums {
    double center[SBN_TILE_CHANNELS], sum[SBN_TILE_CHANNELS], dot[SBN_TILE_CHANNELS];
} __attribute__((aligned(64)));

INLINE struct wide load_wide(enum sbn_dtype dtype, const double *from)
{
    struct wide wide = {(doubles)load_bytes((const char *)from, VECTOR_BYTES), {0}};
    if (dtype != SBN_FLOAT64)
        wide.high = (doubles)load_bytes((const char *)(from + DOUBLE_LANES), VECTOR_BYTES);
    return wide;
}

INLINE void store_wide(enum sbn_dtype dtype, double *to, struct wide wide)
{
    store_bytes((char *)to, (words)wide.low, VECTOR_BYTES);
    if (dtype != SBN_FLOAT64)
        store_bytes((char *)(to + DOUBLE_LANES), (words)wide.high, VECTOR_BYTES);
}

enum { ROWS_AT_ONCE = 4 };

INLINE void reduce_columns(enum sbn_dtype dtype, enum reduction kind, const struct line *rows,
                           const struct lookahead *ahead, int row_count, int column, int lanes,
                           struct column_sums *table)
{
    struct wide center = load_wide(dtype, table->center + column);
    struct wide_sums sums = {load_wide(dtype, table->sum + column),
                             load_wide(dtype, table->dot + column)};
#pragma GCC unroll 4
    for (int row = 0; row < row_count; row++) {
        accumulate(dtype, kind, &rows[row], column, lanes, center, &sums);
        prefetch_inputs(dtype, kind, &rows[row], ahead, column);
    }
    store_wide(dtype, table->sum + column, sums.sum);
    store_wide(dtype, table->dot + column, sums.dot);
}

/* Takes rows `first`, `first + step` and so on, to share the loads and stores of the table. */
INLINE void reduce_row_set(enum sbn_dtype dtype, enum reduction kind,
                           const struct sbn_tensors *tensors, const struct lookahead *ahead,
                           int64_t first, int64_t step, int row_count, int columns,
                           struct column_sums *table)
{
    const int lanes = value_lanes(dtype);
    struct line rows[ROWS_AT_ONCE];
#pragma GCC unroll 4
    for (int row = 0; row < row_count; row++)
        rows[row] = line_at(tensors, dtype, 0, 0, first + row * step);
    int column = 0;
    for (; column + lanes <= columns; column += lanes)
        reduce_columns(dtype, kind, rows, ahead, row_count, column, lanes, table);
    if (column < columns)
        reduce_columns(dtype, kind, rows, ahead, row_count, column, columns - column, table);
}

INLINE void reduce_rows(enum sbn_dtype dtype, enum reduction kind,
                        const struct sbn_tensors *tensors, const double *center, double *sum,
                        double *dot)
{
    const int channels = tensors->channels;
    const struct folding folding = fold_rows(tensors);
    const struct lookahead ahead = look_ahead(tensors, dtype, folding);
    struct column_sums table;
    size_t used = (folding.columns + FLOAT_LANES - 1) / FLOAT_LANES * sizeof(double[FLOAT_LANES]);
    memset(table.center, 0, used);
    memset(table.sum, 0, used);
    memset(table.dot, 0, used);
    for (int column = 0; column < folding.columns; column += channels)
        memcpy(table.center + column, center, channels * sizeof *center);

    /* The rows of a set lie far apart, so that the prefetcher sees a few plain streams. */
    int64_t sets = folding.rows / ROWS_AT_ONCE;
    for (int64_t set = 0; set < sets; set++)
        reduce_row_set(dtype, kind, tensors, &ahead, set * folding.fold, sets * folding.fold,
                       ROWS_AT_ONCE, folding.columns, &table);
    for (int64_t row = sets * ROWS_AT_ONCE; row * folding.fold < tensors->count; row++)
        reduce_row_set(dtype, kind, tensors, &ahead, row * folding.fold, 0, 1,
                       row < folding.rows ? folding.columns : folding.last_columns, &table);

    for (int column = 0; column < folding.columns; column += channels) {
        for (int channel = 0; channel < channels; channel++) {
            sum[channel] += table.sum[column + channel];
            dot[channel] += table.dot[column + channel];
        }
    }
}

INLINE void reduce_arranged(enum sbn_dtype dtype, enum reduction kind,
                            const struct sbn_tensors *tensors, const double *center, double *sum,
                            double *dot)
{
    if (tensors->arrangement == SBN_ROWS)
        reduce_rows(dtype, kind, tensors, center, sum, dot);
    else
        reduce_planes(dtype, kind, tensors, center, sum, dot);
}

static void reduce(const struct sbn_tensors *tensors, const double *center, double *sum,
                   double *dot)
{
    if (!tensors->views[SBN_ADDEND].data)
        WITH_DTYPE(tensors->dtype, reduce_arranged, MOMENTS, tensors, center, sum, dot);
    else if (!tensors->views[SBN_GATE].data)
        WITH_DTYPE(tensors->dtype, reduce_arranged, GRADIENT, tensors, center, sum, dot);
    else
        WITH_DTYPE(tensors->dtype, reduce_arranged, GATED_GRADIENT, tensors, center, sum, dot);
}
