#pragma once

#include "client/cuda/status.h"
#include "kernels/layer.h"

/* Refuses a call with an array that `device`, the current one, cannot reach. A kernel that touched
 * it would ruin the application's context. Any thread. */
sbn_status sbn_check_pointers(const struct sbn_layer *layer, int device, cudaStream_t stream);
