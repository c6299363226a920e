#include "kernels/cpu/variants.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has_avx2(void)
{
    /* Clang's __builtin_cpu_supports does not know F16C. */
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("bmi2");
}
#endif

static bool always(void)
{
    return true;
}

const struct sbn_cpu_variant sbn_cpu_variants[] = {
#ifdef __x86_64__
    {"avx512", has_avx512, &sbn_avx512_kernels},
    {"avx2", has_avx2, &sbn_avx2_kernels},
#endif
    {"portable", always, &sbn_portable_kernels},
    {"reference", always, &sbn_reference_kernels},
    {NULL, NULL, NULL},
};

const struct sbn_cpu_variant *sbn_cpu_variant(const char *name)
{
    for (const struct sbn_cpu_variant *variant = sbn_cpu_variants; variant->name; variant++)
        if ((!name || strcmp(name, variant->name) == 0) && variant->runs_here())
            return variant;
    return NULL;
}
