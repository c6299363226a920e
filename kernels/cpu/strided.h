/* Runs vector kernels on tensors that are neither planes nor rows, such as an input and a gradient
 * in different layouts, by copying small blocks through the stack. */
#pragma once

#include "kernels/cpu/variants.h"

void sbn_reduce_strided(const struct sbn_cpu_kernels *kernels, const struct sbn_tensors *tensors,
                        const double *center, double *sum, double *dot);

void sbn_transform_strided(const struct sbn_cpu_kernels *kernels, const struct sbn_tensors *tensors,
                           const struct sbn_affine *affine, bool relu);
