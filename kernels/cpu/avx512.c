/* The vector kernels for AVX-512 F, BW, DQ and VL. */
#define VECTOR_BYTES 64
#include "kernels/cpu/vector_reduce.h"
#include "kernels/cpu/vector_transform.h"

#include <immintrin.h>

INLINE __mmask32 halfword_mask(int size)
{
    return _bzhi_u32(~0U, size / 2);
}

INLINE words load_bytes(const char *from, int size)
{
    if (size == VECTOR_BYTES)
        return (words)_mm512_loadu_si512(from);
    if (size == VECTOR_BYTES / 2)
        return (words)_mm512_zextsi256_si512(_mm256_loadu_si256((const __m256i_u *)from));
    return (words)_mm512_maskz_loadu_epi16(halfword_mask(size), from);
}

INLINE void store_bytes(char *to, words value, int size)
{
    if (size == VECTOR_BYTES)
        _mm512_storeu_si512(to, (__m512i)value);
    else if (size == VECTOR_BYTES / 2)
        _mm256_storeu_si256((__m256i_u *)to, _mm512_castsi512_si256((__m512i)value));
    else
        _mm512_mask_storeu_epi16(to, halfword_mask(size), (__m512i)value);
}

INLINE floats widen_float16(words packed)
{
    return _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)packed));
}

INLINE words narrow_float16(floats values)
{
    return (words)_mm512_castsi256_si512(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words spread_halfwords(words packed)
{
    const words sources = (words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return (words)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)sources, (__m512i)packed);
}

INLINE words gather_halfwords(words spread)
{
    const words sources = (words){0, 1, 2, 3, 4, 5, 6, 7} * 0x40004 + 0x30001;
    return (words)_mm512_permutexvar_epi16((__m512i)sources, (__m512i)spread);
}

INLINE doubles widen_low(floats values)
{
    return _mm512_cvtps_pd(_mm512_castps512_ps256(values));
}

INLINE doubles widen_high(floats values)
{
    return _mm512_cvtps_pd(_mm512_extractf32x8_ps(values, 1));
}

INLINE double add_lanes(doubles values)
{
    return _mm512_reduce_add_pd(values);
}

const struct sbn_cpu_kernels sbn_avx512_kernels = {reduce, transform};
