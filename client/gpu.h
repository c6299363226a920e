/* The client's CUDA side: client/cuda, or no_gpu.c in a build without nvcc. */
#pragma once

#include "client/group.h"

/* The release that the kernels were built with, or 0 if there are none. */
int sbn_gpu_cuda_version(void);

/* Binds the group to the current device and sets it up there, unless that is done. */
sbn_status sbn_gpu_attach(syncbn_group *group);

/* Checks that a call can run, and attaches the group if the call needs it. Enqueues nothing. */
sbn_status sbn_gpu_admit(syncbn_group *group, const struct sbn_layer *layer, void *stream);

/* Enqueues a call that was admitted. A first half leaves the group's failure to the second. */
sbn_status sbn_gpu_run(syncbn_group *group, const struct sbn_layer_call *call,
                       enum sbn_halves halves);

/* Whether a kernel of the group is queued or running. It does not wait, and leaves the thread's
 * current device as it is. */
sbn_status sbn_gpu_query(syncbn_group *group, bool *busy);

/* Between the host and the current device, either way, after all that is queued there. */
sbn_status sbn_gpu_copy(void *to, const void *from, size_t size);

/* Frees what attaching made. The group must be drained. CUDA may wait for the whole device. */
void sbn_gpu_release(syncbn_group *group);
