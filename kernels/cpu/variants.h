/* The CPU kernels, once for each instruction set. */
#pragma once

#include "kernels/layer.h"

/* A kernel takes at most this many channels, so that its tables fit the stack and the L1 cache. */
enum { SBN_CPU_TILE = 512 };

/* The tensors are not empty. Every variant but the reference takes only planes and rows. */
struct sbn_cpu_kernels {
    /* With d = x - center: adds sum(d) and sum(d d) to `sum` and `dot`, or, given an addend g,
     * sum(g) and sum(g d). */
    void (*reduce)(const struct sbn_tensors *tensors, const double *center, double *sum,
                   double *dot);
    /* An absent x counts as 0. Without an addend, the gain is 1. */
    void (*transform)(const struct sbn_tensors *tensors, const struct sbn_affine *affine,
                      bool relu);
};

struct sbn_cpu_variant {
    const char *name;
    bool (*runs_here)(void);
    const struct sbn_cpu_kernels *kernels;
};

/* Fastest first, and ended by a NULL name. */
extern const struct sbn_cpu_variant sbn_cpu_variants[];

/* The named variant, or for NULL the fastest. NULL if this processor runs no such variant. */
const struct sbn_cpu_variant *sbn_cpu_variant(const char *name);

extern const struct sbn_cpu_kernels sbn_avx512_kernels, sbn_avx2_kernels, sbn_portable_kernels,
    sbn_reference_kernels;
