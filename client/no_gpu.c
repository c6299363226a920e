#include "client/gpu.h"

int sbn_gpu_cuda_version(void)
{
    return 0;
}

sbn_status sbn_gpu_attach(syncbn_group *group)
{
    return client_fail(
        SBN_ERR_CUDA,
        "this libsyncbn-client was built without CUDA; build it with nvcc on the PATH");
}

sbn_status sbn_gpu_admit(syncbn_group *group, const struct sbn_layer *layer, void *stream)
{
    return sbn_gpu_attach(group);
}

sbn_status sbn_gpu_run(syncbn_group *group, const struct sbn_layer_call *call,
                       enum sbn_halves halves)
{
    return sbn_gpu_attach(group);
}

sbn_status sbn_gpu_copy(void *to, const void *from, size_t size)
{
    return sbn_gpu_attach(NULL);
}

sbn_status sbn_gpu_query(syncbn_group *group, bool *busy)
{
    *busy = false;
    return SBN_OK;
}

void sbn_gpu_release(syncbn_group *group) {}
