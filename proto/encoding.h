/* How values become the words of proto/words.h. No value becomes 0, which means "not yet".
 *
 * A channel's request is a pair: its moments in forward, and its two sums in backward. A pair takes
 * two words, or one if the tensors have 16 bits. A reply always takes two, and is exact. */
#pragma once

#include "proto/moments.h"

#include <stdbool.h>

enum sbn_encoding { SBN_ENCODE_DOUBLES, SBN_ENCODE_FLOAT16, SBN_ENCODE_BFLOAT16, SBN_ENCODINGS };

SBN_INLINE uint32_t sbn_words_per_channel(enum sbn_encoding encoding)
{
    return encoding == SBN_ENCODE_DOUBLES ? 2 : 1;
}

/* Words are inverted, so only a NaN of all ones could be taken for "not yet". */
SBN_INLINE uint64_t sbn_encode_double(double value)
{
    return ~sbn_bits_of(sbn_with_one_nan(value));
}

SBN_INLINE double sbn_decode_double(uint64_t word)
{
    return sbn_double_of(~word);
}

/* The largest count reads as one less. */
SBN_INLINE uint64_t sbn_encode_count(uint64_t count)
{
    return ~count ? ~count : 1;
}

SBN_INLINE uint64_t sbn_decode_count(uint64_t word)
{
    return ~word;
}

/* The bits of `value` above the lowest `dropped`, rounded to the nearest. */
SBN_INLINE uint64_t sbn_upper_bits(double value, int dropped)
{
    return (sbn_bits_of(value) + (UINT64_C(1) << (dropped - 1))) >> dropped;
}

/* Two sums in one word, as the upper halves of their doubles. Each is within 2^-21. Two fp32 values
 * would overflow, since bf16 has their range. */
SBN_INLINE uint64_t sbn_encode_sums(double sum, double dot)
{
    return ~(sbn_upper_bits(sbn_with_one_nan(sum), 32) << 32 |
             sbn_upper_bits(sbn_with_one_nan(dot), 32));
}

SBN_INLINE double sbn_decode_sum(uint64_t word)
{
    return sbn_double_of(~word >> 32 << 32);
}

SBN_INLINE double sbn_decode_dot(uint64_t word)
{
    return sbn_double_of(~word << 32);
}

/* The moments of 16-bit values in one word. An fp32 mean would be off by 4e-5 deviations once it is
 * 1,000 deviations from 0. These fields are within 2^-20 deviations wherever it is:
 *
 *   center  16 bits  the number of the tensors' type that is nearest to the mean
 *   offset  20 bits  (mean - center) / spread, from -1 to 1
 *   spread  28 bits  the standard deviation and a margin, as an fp32 without sign and last 3 bits
 *
 * The offset has that range because no value is nearer to the mean than the center is. A spread
 * that is infinite as an fp32 stands for moments that are not finite. */
#define SBN_SPREAD_MARGIN (1 + 0x1p-10)
enum { SBN_OFFSET_BITS = 20, SBN_SPREAD_BITS = 28, SBN_INFINITE_SPREAD = 0xff00000 };

/* Divided by this, a double has the exponent field of the narrower type, also where that is
 * subnormal. Converting is then only a shift. */
#define SBN_FLOAT32_SCALE 0x1p896

SBN_INLINE double sbn_center_scale(enum sbn_encoding encoding)
{
    return encoding == SBN_ENCODE_FLOAT16 ? 0x1p1008 : SBN_FLOAT32_SCALE;
}

/* The bits of a double's significand that the center lacks. */
SBN_INLINE int sbn_center_shift(enum sbn_encoding encoding)
{
    return encoding == SBN_ENCODE_FLOAT16 ? 42 : 45;
}

SBN_INLINE double sbn_center_in(uint64_t bits, enum sbn_encoding encoding)
{
    const uint64_t sign = bits & UINT64_C(1) << 63, magnitude = bits & UINT64_C(0x7fff) << 48;
    return sbn_double_of(sign | magnitude >> (48 - sbn_center_shift(encoding))) *
           sbn_center_scale(encoding);
}

SBN_INLINE double sbn_spread_in(uint64_t bits)
{
    return sbn_double_of((bits & ((UINT64_C(1) << SBN_SPREAD_BITS) - 1)) << 32) * SBN_FLOAT32_SCALE;
}

SBN_INLINE uint64_t sbn_encode_moments(struct sbn_moments moments, double per_value,
                                       enum sbn_encoding encoding)
{
    const double spread = sqrt(moments.deviations * per_value) * SBN_SPREAD_MARGIN;
    if (sbn_poison_of(moments.mean, spread) != 0)
        return ~(uint64_t)SBN_INFINITE_SPREAD;
    const double scaled = fabs(moments.mean) * (1 / sbn_center_scale(encoding));
    const uint64_t bits = (sbn_bits_of(moments.mean) & UINT64_C(1) << 63) |
                          sbn_upper_bits(scaled, sbn_center_shift(encoding)) << 48 |
                          sbn_upper_bits(spread * (1 / SBN_FLOAT32_SCALE), 32);
    const double rest = moments.mean - sbn_center_in(bits, encoding), unit = sbn_spread_in(bits);
    /* From 2 to 4, the significand is a fixed-point number. */
    const double offset = 3 + fmax(-1.0, fmin(unit > 0 ? rest / unit : 0, 1 - 0x1p-19));
    const uint64_t field = sbn_upper_bits(offset, 32) & ((1U << SBN_OFFSET_BITS) - 1);
    return ~(bits | field << SBN_SPREAD_BITS);
}

SBN_INLINE struct sbn_moments sbn_decode_moments(uint64_t word, double count,
                                                 enum sbn_encoding encoding)
{
    const uint64_t bits = ~word;
    const uint64_t field = bits << (32 - SBN_SPREAD_BITS) & ((UINT64_C(1) << SBN_OFFSET_BITS) - 1)
                                                                << 32;
    const double offset = sbn_double_of(sbn_bits_of(2) | field) - 3, stored = sbn_spread_in(bits);
    const double spread = stored < 0x1p128 ? stored : SBN_NAN;
    struct sbn_moments moments = {sbn_center_in(bits, encoding) + offset * spread,
                                  spread * spread *
                                      (count / (SBN_SPREAD_MARGIN * SBN_SPREAD_MARGIN))};
    return moments;
}
