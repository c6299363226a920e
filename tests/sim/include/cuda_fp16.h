// For the simulator, a half is its bits.
#pragma once

#include "kernels/dtype.h"

#define __ushort_as_half(bits) (bits)
#define __half_as_ushort(bits) (bits)
#define __half2float sbn_widen_float16
#define __float2half_rn sbn_narrow_float16
#define __floats2half2_rn(low, high)                                                               \
    (sbn_narrow_float16(low) | (uint32_t)sbn_narrow_float16(high) << 16)
