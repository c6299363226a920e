/* The vector kernels for AVX2 with FMA and F16C. */
#define VECTOR_BYTES 32
#include "kernels/cpu/vector_reduce.h"
#include "kernels/cpu/vector_transform.h"

#include <immintrin.h>

static const words word_numbers = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE __m256i whole_words(int size)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(size / 4), (__m256i)word_numbers);
}

INLINE words load_bytes(const char *from, int size)
{
    if (size == VECTOR_BYTES)
        return (words)_mm256_loadu_si256((const __m256i_u *)from);
    if (size == VECTOR_BYTES / 2)
        return (words)_mm256_zextsi128_si256(_mm_loadu_si128((const __m128i_u *)from));
    words value = (words)_mm256_maskload_epi32((const int *)from, whole_words(size));
    if (size % 4) {
        uint16_t last;
        memcpy(&last, from + size - sizeof last, sizeof last);
        value |= (words)(word_numbers == (uint32_t)size / 4) & (uint32_t)last;
    }
    return value;
}

INLINE void store_bytes(char *to, words value, int size)
{
    if (size == VECTOR_BYTES) {
        _mm256_storeu_si256((__m256i_u *)to, (__m256i)value);
        return;
    }
    /* In pieces, since a masked store is very slow on AMD's processors. */
    __m128i rest = _mm256_castsi256_si128((__m256i)value);
    if (size & 16) {
        _mm_storeu_si128((__m128i_u *)to, rest);
        rest = _mm256_extracti128_si256((__m256i)value, 1);
    }
    uint64_t bits = (uint64_t)_mm_cvtsi128_si64(rest);
    if (size & 8) {
        memcpy(to + (size & 16), &bits, 8);
        bits = (uint64_t)_mm_extract_epi64(rest, 1);
    }
    if (size & 4) {
        memcpy(to + (size & 24), &bits, 4);
        bits >>= 32;
    }
    if (size & 2)
        memcpy(to + (size & 28), &bits, 2);
}

INLINE floats widen_float16(words packed)
{
    return _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)packed));
}

INLINE words narrow_float16(floats values)
{
    return (words)_mm256_castsi128_si256(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words spread_halfwords(words packed)
{
    return (words)_mm256_cvtepu16_epi32(_mm256_castsi256_si128((__m256i)packed)) << 16;
}

INLINE words gather_halfwords(words spread)
{
    __m256i low = (__m256i)(spread >> 16);
    return (words)_mm256_permute4x64_epi64(_mm256_packus_epi32(low, low), 0x08);
}

INLINE doubles widen_low(floats values)
{
    return _mm256_cvtps_pd(_mm256_castps256_ps128(values));
}

INLINE doubles widen_high(floats values)
{
    return _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
}

INLINE double add_lanes(doubles values)
{
    return (values[0] + values[2]) + (values[1] + values[3]);
}

const struct sbn_cpu_kernels sbn_avx2_kernels = {reduce, transform};
