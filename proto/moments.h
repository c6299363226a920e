/* The arithmetic on one channel's moments that both the worker and a GPU do. Each step is one IEEE
 * operation, so both get the same bits. */
#pragma once

#include "proto/util/inline.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

SBN_INLINE uint64_t sbn_bits_of(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SBN_INLINE double sbn_double_of(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Processors differ in the NaN that arithmetic gives, so results get this one. */
#define SBN_NAN sbn_double_of(UINT64_C(0x7ff8) << 48)

SBN_INLINE double sbn_with_one_nan(double value)
{
    return value == value ? value : SBN_NAN;
}

struct sbn_moments {
    double mean, deviations; /* the second is the sum of their squares */
};

/* From the sums of x - shift and of its square. */
SBN_INLINE struct sbn_moments sbn_center(double sum, double sumsq, double shift, double per_value)
{
    double offset = sum * per_value;
    double deviations = sumsq - sum * offset;
    /* Rounding can make it negative. The product keeps an infinity from clamping to zero. */
    double zero = 0 - deviations * 0;
    struct sbn_moments moments = {shift + offset, deviations < 0 ? zero : deviations};
    return moments;
}

/* NaN unless both are finite, and otherwise 0. */
SBN_INLINE double sbn_poison_of(double a, double b)
{
    return a * 0 + b * 0;
}

/* An infinite variance would give a plausible zero, and so gives NaN. */
SBN_INLINE double sbn_invstd_of(double mean, double variance, double eps)
{
    return sbn_with_one_nan(1 / sqrt(variance + eps) + sbn_poison_of(variance, mean));
}
