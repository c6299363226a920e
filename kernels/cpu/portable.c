/* The vector kernels in the compiler's own 16-byte vectors, which become NEON or SSE2. */
#define VECTOR_BYTES 16
#include "kernels/cpu/vector_reduce.h"
#include "kernels/cpu/vector_transform.h"

typedef int32_t integers __attribute__((vector_size(16)));
typedef uint16_t halfwords __attribute__((vector_size(16)));
typedef double four_doubles __attribute__((vector_size(32)));

INLINE words load_bytes(const char *from, int size)
{
    if (size == VECTOR_BYTES / 2) {
        int64_t half;
        memcpy(&half, from, sizeof half);
        return (words)(longs){half, 0};
    }
    words value = {0};
    memcpy(&value, from, size);
    return value;
}

INLINE void store_bytes(char *to, words value, int size)
{
    memcpy(to, &value, size);
}

INLINE words spread_halfwords(words packed)
{
    return (words)__builtin_shufflevector((halfwords){0}, (halfwords)packed, 0, 8, 1, 9, 2, 10, 3,
                                          11);
}

INLINE words gather_halfwords(words spread)
{
    return (words)__builtin_shufflevector((halfwords)spread, (halfwords)spread, 1, 3, 5, 7, 9, 11,
                                          13, 15);
}

#ifdef __aarch64__
#include <arm_neon.h>

INLINE floats widen_float16(words packed)
{
    return (floats)vcvt_f32_f16(vreinterpret_f16_u32(vget_low_u32((uint32x4_t)packed)));
}

INLINE words narrow_float16(floats values)
{
    uint32x2_t packed = vreinterpret_u32_f16(vcvt_f16_f32((float32x4_t)values));
    return (words)vcombine_u32(packed, packed);
}
#else
/* The steps of sbn_widen_float16 and sbn_narrow_float16, without branches. */

INLINE floats widen_float16(words packed)
{
    words bits = spread_halfwords(packed);
    integers magnitude = (integers)((bits & 0x7fff0000) >> 3);
    words rebias = choose((words)(magnitude >= 0x7c00 << 13), (words){0} + ((255U - 31) << 23),
                          (words){0} + ((127U - 15) << 23));
    floats subnormal = __builtin_convertvector(magnitude, floats) * 0x1p-37F;
    return (floats)((bits & 0x80000000) | choose((words)(magnitude < 0x400 << 13), (words)subnormal,
                                                 (words)magnitude + rebias));
}

INLINE words narrow_float16(floats values)
{
    integers magnitude = (integers)values & 0x7fffffff;
    words normal = round_bits((words)magnitude - ((127U - 15) << 23), 13);
    words subnormal = (words)((floats)magnitude + 0.5F) - sbn_bits_of_float(0.5F);
    words special = 0x7c00 | ((words)(magnitude > 0x7f800000) & 0x200);
    words bits = choose((words)(magnitude >= (127 + 16) << 23), special,
                        choose((words)(magnitude >= (127 - 14) << 23), normal, subnormal));
    return gather_halfwords(bits << 16 | ((words)values & 0x80000000));
}
#endif

INLINE doubles widen_low(floats values)
{
    four_doubles wide = __builtin_convertvector(values, four_doubles);
    return (doubles){wide[0], wide[1]};
}

INLINE doubles widen_high(floats values)
{
    four_doubles wide = __builtin_convertvector(values, four_doubles);
    return (doubles){wide[2], wide[3]};
}

INLINE double add_lanes(doubles values)
{
    return values[0] + values[1];
}

const struct sbn_cpu_kernels sbn_portable_kernels = {reduce, transform};
