/* What both passes do on their way along a plane or a row. */
#pragma once

#include "kernels/cpu/vector_activation.h"

/* What a loop does. The compiler leaves out the branches on whatever part of this is constant. */
struct recipe {
    enum sbn_dtype dtype;
    bool rows, reduces, backward, recomputes, result_has_x, masked;
    bool has[SBN_ROLES];
    struct activation activation;
};

#define FOR_EACH_ROLE(role)                                                                        \
    _Pragma("GCC unroll 6") for (int(role) = 0; (role) < SBN_ROLES; (role)++)

/* A number of bytes for each tensor. */
struct distance {
    int64_t of[SBN_ROLES];
};

enum { ALONG_CHANNELS = -1 };

INLINE struct distance step_along(struct recipe recipe, const struct sbn_tensors *tensors, int axis,
                                  int64_t steps)
{
    struct distance distance;
    FOR_EACH_ROLE (role) {
        const struct sbn_view *view = &tensors->views[role];
        int64_t stride = axis == ALONG_CHANNELS ? view->channel_stride : view->strides[axis];
        distance.of[role] = view->data ? steps * stride * sbn_dtype_size(recipe.dtype) : 0;
    }
    return distance;
}

/* Where each tensor's current plane or row starts. These are numbers, since a walk moves those of
 * absent tensors too, and ends beyond the last line. */
struct line {
    uintptr_t of[SBN_ROLES];
};

INLINE struct line first_line(const struct sbn_tensors *tensors)
{
    struct line line;
    FOR_EACH_ROLE (role)
        line.of[role] = (uintptr_t)tensors->views[role].data;
    return line;
}

INLINE struct line moved(struct line line, struct distance distance, int64_t times)
{
    FOR_EACH_ROLE (role)
        line.of[role] += distance.of[role] * times;
    return line;
}

INLINE char *start_of(struct line line, enum sbn_role role)
{
    return (char *)line.of[role]; /* NOLINT(performance-no-int-to-ptr) */
}

/* How far ahead to fetch where values follow each other. The end of a plane or row stalls the loads
 * that would run ahead, and more than this would push a wide row's tables out of the L1 cache. */
enum { CLOSE_AHEAD = 2048 };

/* The processor's own prefetching loses the thread where rows have gaps between them, as a tile's
 * do. Those are fetched a few rows ahead. */
INLINE int64_t look_ahead(struct recipe recipe, const struct sbn_tensors *tensors)
{
    enum { BYTES_IN_FLIGHT = 6144 };
    const int64_t stride = tensors->views[SBN_X].strides[0];
    if (stride == tensors->channels)
        return CLOSE_AHEAD;
    int rows = (BYTES_IN_FLIGHT - 1) / (tensors->channels * sbn_dtype_size(recipe.dtype)) + 1;
    return stride * rows * sbn_dtype_size(recipe.dtype);
}

/* The address may be outside the tensor, which does a prefetch no harm. */
INLINE void prefetch(struct recipe recipe, struct line line, int64_t ahead, int64_t index)
{
    const int size = sbn_dtype_size(recipe.dtype);
    FOR_EACH_ROLE (role) {
        if (!recipe.has[role])
            continue;
        const char *address = start_of(line, role) + index * size + ahead;
        __builtin_prefetch(address);
        if (pack_lanes(recipe.dtype) * size > 64)
            __builtin_prefetch(address + 64);
    }
}

/* A plane has one of each coefficient. Those of a row stay in the table. */
struct coefficients {
    words of_plane[SBN_COEFFICIENTS];
    const char *of_row;
    const char *lanes; /* of a plane's mask */
};

INLINE const char *entry_of(struct recipe recipe, const char *entries, enum sbn_coefficient which,
                            int64_t channel)
{
    const struct sbn_table *table = NULL;
    return entries + which * sizeof *table->of +
           channel * sbn_dtype_size(sbn_arithmetic(recipe.dtype));
}

/* Those that the table lacks are never used. */
INLINE struct coefficients coefficients_of_plane(struct recipe recipe, const char *entries,
                                                 int channel)
{
    struct coefficients k = {.of_row = NULL};
#pragma GCC unroll 6
    for (int which = 0; which < SBN_COEFFICIENTS; which++)
        k.of_plane[which] =
            broadcast(recipe.dtype, sbn_get(sbn_arithmetic(recipe.dtype),
                                            entry_of(recipe, entries, which, channel), 0));
    return k;
}

INLINE words coefficient(struct recipe recipe, const struct coefficients *k,
                         enum sbn_coefficient which, struct place place, int half)
{
    if (!recipe.rows)
        return k->of_plane[which];
    return load_vector(entry_of(recipe, k->of_row, which, place.index) +
                       half * (int64_t)VECTOR_BYTES);
}

INLINE const char *lanes_of(struct recipe recipe, const struct sbn_tile *tile, int64_t image)
{
    const int64_t bytes = tile->tensors.sizes[0] * sbn_dtype_size(sbn_arithmetic(recipe.dtype));
    return recipe.masked ? tile->lanes + image * bytes : NULL;
}

INLINE struct pack without_padding(struct recipe recipe, const struct coefficients *k,
                                   struct place place, struct pack pack)
{
    const int size = sbn_dtype_size(sbn_arithmetic(recipe.dtype));
    if (recipe.masked && !recipe.rows)
        FOR_EACH_HALF (half)
            pack.half[half] &=
                load_vector(k->lanes + place.index * size + half * (int64_t)VECTOR_BYTES);
    return pack;
}

INLINE bool row_is_padding(struct recipe recipe, const struct sbn_tensors *tensors, int64_t row)
{
    return recipe.masked && !((const uint8_t *)tensors->mask.data)[row * tensors->mask.strides[0]];
}

INLINE void clear_row(struct recipe recipe, struct line line, int64_t length)
{
    for (enum sbn_role role = SBN_RESULT; role <= SBN_GATED; role++)
        if (recipe.has[role])
            memset(start_of(line, role), 0, length * sbn_dtype_size(recipe.dtype));
}

INLINE struct pack deviations(struct recipe recipe, struct line line, struct place place,
                              const struct coefficients *k)
{
    struct pack x = load_pack(recipe.dtype, start_of(line, SBN_X), place);
    FOR_EACH_HALF (half)
        x.half[half] =
            subtract(recipe.dtype, x.half[half], coefficient(recipe, k, SBN_CENTER, place, half));
    return x;
}

INLINE struct pack activation_input(struct recipe recipe, struct line line, struct place place,
                                    const struct coefficients *k, struct pack deviation,
                                    enum sbn_role residual_role)
{
    struct pack u;
    FOR_EACH_HALF (half)
        u.half[half] = multiply_add(recipe.dtype, deviation.half[half],
                                    coefficient(recipe, k, SBN_SCALE, place, half),
                                    coefficient(recipe, k, SBN_OFFSET, place, half));
    if (recipe.has[residual_role]) {
        struct pack residual = load_pack(recipe.dtype, start_of(line, residual_role), place);
        FOR_EACH_HALF (half)
            u.half[half] = add(recipe.dtype, u.half[half], residual.half[half]);
    }
    return u;
}

/* Also stores it, if the tile has a place for it. */
INLINE struct pack gated_gradient(struct recipe recipe, struct line line, struct place place,
                                  const struct coefficients *k, struct pack deviation)
{
    struct pack gradient = load_pack(recipe.dtype, start_of(line, SBN_ADDEND), place);
    if (recipe.has[SBN_FORK]) {
        struct pack other = load_pack(recipe.dtype, start_of(line, SBN_FORK), place);
        FOR_EACH_HALF (half)
            other.half[half] = add(recipe.dtype, gradient.half[half], other.half[half]);
        gradient = round_pack(recipe.dtype, other);
    }
    struct pack u = gradient;
    if (recipe.recomputes)
        u = activation_input(recipe, line, place, k, deviation, SBN_GATE);
    else if (recipe.has[SBN_GATE])
        u = load_pack(recipe.dtype, start_of(line, SBN_GATE), place);
    struct pack gated = apply_activation(recipe.dtype, recipe.activation, u, &gradient);
    /* A transform clears its result anyway. */
    if (recipe.reduces || recipe.has[SBN_GATED])
        gated = without_padding(recipe, k, place, gated);
    if (recipe.has[SBN_GATED])
        store_pack(recipe.dtype, start_of(line, SBN_GATED), place, gated);
    return gated;
}
