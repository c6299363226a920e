/* Runs many short planes, such as 7 by 7, as rows: an image's planes lie end to end, so each of
 * their positions can be a column. Plane by plane, tails and adding up lanes would cost more than
 * the values themselves. */
#pragma once

#include "kernels/cpu/variants.h"

bool sbn_has_short_planes(const struct sbn_tensors *tensors);

/* The channels that go into one row. */
int sbn_short_planes_at_once(const struct sbn_tensors *tensors);

void sbn_reduce_short_planes(const struct sbn_cpu_kernels *kernels,
                             const struct sbn_tensors *tensors, const double *center, double *sum,
                             double *dot);

void sbn_transform_short_planes(const struct sbn_cpu_kernels *kernels,
                                const struct sbn_tensors *tensors, const struct sbn_affine *affine,
                                bool relu);
