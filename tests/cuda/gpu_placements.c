/* The two ways in which a GPU rank waits. */
#include "tests/cuda/gpu.h"

static bool available(const struct placement *placement)
{
    return count_gpus() > 0;
}

/* As many ranks as there are GPUs get one each, and poll on it. The rest are on the host. */
static const struct device *enter_own_gpu(const struct placement *placement, int rank)
{
    if (rank >= count_gpus())
        return &host_device;
    EXPECT_CUDA(cudaSetDevice(rank));
    return &cuda_device;
}

/* Two ranks share a GPU and wait on the host. The rest are on the host. */
static const struct device *enter_shared_gpu(const struct placement *placement, int rank)
{
    return rank < 2 ? &cuda_device : &host_device;
}

const struct placement *placement_at(int index)
{
    static const struct placement placements[] = {{"own-gpu", available, enter_own_gpu},
                                                  {"shared-gpu", available, enter_shared_gpu}};
    return index < COUNT_OF(placements) ? &placements[index] : NULL;
}
