/* Vector types, and what each instruction set supplies for them.
 *
 * avx512.c, avx2.c and portable.c each define VECTOR_BYTES, include this file, define the functions
 * declared here, and so get the kernels of vector_kernels.h. Everything is
 * inlined, so that a constant dtype or size selects its code at compile time. */
#pragma once

#include "kernels/cpu/variants.h"
#include "proto/util/vectors.h"

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t integers __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t longs __attribute__((vector_size(VECTOR_BYTES)));

enum { FLOAT_LANES = VECTOR_BYTES / 4, DOUBLE_LANES = VECTOR_BYTES / 8 };

/* Nothing past `size` bytes is touched. For a load, missing lanes are 0, and a size that is a
 * multiple of 4 may be negative or exceed a vector. Otherwise it is even and less than a vector. */
INLINE words load_part(const char *from, int size);
INLINE void store_part(char *to, words value, int size);

/* Half a vector of memory widens into one vector, and two vectors narrow into one. */
static floats widen_float16(const char *from);
static words narrow_float16(floats first, floats second);
INLINE floats widen_bfloat16(const char *from);
INLINE words narrow_bfloat16(floats first, floats second);

/* a b + c. The compiler fuses nothing by itself, so that an expression gives the same bits in every
 * loop: in forward and backward, and however a pass is cut. */
INLINE floats fused_floats(floats a, floats b, floats c);
INLINE doubles fused_doubles(doubles a, doubles b, doubles c);

/* NaN stays NaN. */
INLINE floats at_least(floats values, float limit);
INLINE floats at_most(floats values, float limit);

INLINE doubles widen_low(floats values);
INLINE doubles widen_high(floats values);
INLINE double add_lanes(doubles values);

/* These types may be unaligned, and may alias anything. */
INLINE words load_vector(const void *from)
{
    typedef words unaligned __attribute__((aligned(1), may_alias));
    return *(const unaligned *)from;
}

INLINE void store_vector(void *to, words value)
{
    typedef words unaligned __attribute__((aligned(1), may_alias));
    *(unaligned *)to = value;
}

INLINE words word_numbers(void)
{
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_vector(numbers);
}

INLINE floats all_floats(float value)
{
    return value - (floats){0};
}

INLINE words choose(words condition, words if_set, words otherwise)
{
    return (if_set & condition) | (otherwise & ~condition);
}

/* The result is in the high half of each word. */
INLINE words round_to_bfloat16(floats values)
{
    /* All ones is a NaN too, and rounding could have carried a NaN into the sign. */
    words is_nan = (words)(values != values); /* NOLINT(misc-redundant-expression) */
    return ((words)values + 0x7fff + (((words)values >> 16) & 1)) | is_nan;
}

/* A "value" is a vector in the precision of the arithmetic: doubles for fp64, otherwise floats. */
INLINE int value_lanes(enum sbn_dtype dtype)
{
    return dtype == SBN_FLOAT64 ? DOUBLE_LANES : FLOAT_LANES;
}

INLINE words broadcast(enum sbn_dtype dtype, double value)
{
    return dtype == SBN_FLOAT64 ? (words)(value - (doubles){0}) : (words)all_floats((float)value);
}

#define DEFINE_OPERATION(name, operator)                                                           \
    INLINE words name(enum sbn_dtype dtype, words a, words b)                                      \
    {                                                                                              \
        return dtype == SBN_FLOAT64 ? (words)((doubles)a operator(doubles) b)                      \
                                    : (words)((floats)a operator(floats) b);                       \
    }
DEFINE_OPERATION(add, +)
DEFINE_OPERATION(subtract, -)
DEFINE_OPERATION(multiply, *)
DEFINE_OPERATION(is_at_most, <=)

INLINE words multiply_add(enum sbn_dtype dtype, words a, words b, words c)
{
    return dtype == SBN_FLOAT64 ? (words)fused_doubles((doubles)a, (doubles)b, (doubles)c)
                                : (words)fused_floats((floats)a, (floats)b, (floats)c);
}

/* A loop takes a pack of two values in each step. That is one vector of 16-bit numbers. */
struct pack {
    words half[2];
};
_Static_assert(2 * FLOAT_LANES <= SBN_WIDEST_PACK, "a table's padding covers a pack");

#define FOR_EACH_HALF(half) _Pragma("GCC unroll 2") for (int(half) = 0; (half) < 2; (half)++)

INLINE int pack_lanes(enum sbn_dtype dtype)
{
    return 2 * value_lanes(dtype);
}

/* Where a pack is in a plane or row. Only the last one can be partial. */
struct place {
    int64_t index;
    bool is_partial;
    int lanes; /* if it is partial */
};

INLINE struct place whole_pack(int64_t index)
{
    return (struct place){index, false, 0};
}

INLINE struct place partial_pack(int64_t index, int64_t end)
{
    return (struct place){index, true, (int)(end - index)};
}

INLINE struct pack load_pack(enum sbn_dtype dtype, const char *array, struct place place)
{
    const char *from = array + place.index * sbn_dtype_size(dtype);
    const int size = place.lanes * sbn_dtype_size(dtype);
    if (sbn_dtype_size(dtype) > 2 && place.is_partial)
        return (struct pack){
            {load_part(from, size), load_part(from + VECTOR_BYTES, size - VECTOR_BYTES)}};
    if (sbn_dtype_size(dtype) > 2)
        return (struct pack){{load_vector(from), load_vector(from + VECTOR_BYTES)}};
    words padded;
    if (place.is_partial) {
        padded = load_part(from, size);
        from = (const char *)&padded;
    }
    if (dtype == SBN_FLOAT16)
        return (struct pack){
            {(words)widen_float16(from), (words)widen_float16(from + VECTOR_BYTES / 2)}};
    return (struct pack){
        {(words)widen_bfloat16(from), (words)widen_bfloat16(from + VECTOR_BYTES / 2)}};
}

INLINE void store_pack(enum sbn_dtype dtype, char *array, struct place place, struct pack pack)
{
    char *to = array + place.index * sbn_dtype_size(dtype);
    int size = place.lanes * sbn_dtype_size(dtype);
    words last = pack.half[0];
    if (dtype == SBN_FLOAT16) {
        last = narrow_float16((floats)pack.half[0], (floats)pack.half[1]);
    } else if (dtype == SBN_BFLOAT16) {
        last = narrow_bfloat16((floats)pack.half[0], (floats)pack.half[1]);
    } else if (!place.is_partial || size >= VECTOR_BYTES) {
        store_vector(to, pack.half[0]);
        last = pack.half[1];
        to += VECTOR_BYTES;
        size -= VECTOR_BYTES;
    }
    if (place.is_partial)
        store_part(to, last, size);
    else
        store_vector(to, last);
}

/* As if it were stored and loaded. */
INLINE struct pack round_pack(enum sbn_dtype dtype, struct pack pack)
{
    char stored[sizeof pack];
    store_pack(dtype, stored, whole_pack(0), pack);
    return load_pack(dtype, stored, whole_pack(0));
}

/* Clears the lanes that a partial pack lacks. */
INLINE struct pack trim_pack(enum sbn_dtype dtype, struct place place, struct pack pack)
{
    const int used_words = place.lanes * (FLOAT_LANES / value_lanes(dtype));
    if (place.is_partial)
        FOR_EACH_HALF (half)
            pack.half[half] &= (words)((integers)word_numbers() + half * FLOAT_LANES < used_words);
    return pack;
}
