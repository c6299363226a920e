// For the simulator, a bfloat16 is its bits.
#pragma once

#include "kernels/dtype.h"

#define __bfloat16_as_ushort(bits) (bits)
#define __float2bfloat16_rn sbn_narrow_bfloat16
#define __floats2bfloat162_rn(low, high)                                                           \
    (sbn_narrow_bfloat16(low) | (uint32_t)sbn_narrow_bfloat16(high) << 16)
