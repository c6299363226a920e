#include "client/cuda/status.h"

static void append_remedy(struct sbn_error *error, cudaError_t result)
{
    int driver = 0;
    if (result == cudaErrorInsufficientDriver)
        cudaDriverGetVersion(&driver);
    if (result == cudaErrorInsufficientDriver && driver == 0)
        sbn_error_append(error, "; NVIDIA's driver (libcuda.so.1) was not found, so install it, or "
                                "start the container with access to the GPUs");
    else if (result == cudaErrorInsufficientDriver)
        sbn_error_append(error,
                         "; the driver serves CUDA %d.%d and syncbn was built with CUDA %d.%d, so "
                         "update the driver, or build syncbn with the nvcc of CUDA %d",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                         CUDART_VERSION % 1000 / 10, driver < 12000 ? 12 : driver / 1000);
    else if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorUnsupportedPtxVersion)
        sbn_error_append(error,
                         "; syncbn was built without kernels for this GPU, so build it with "
                         "the GPU's compute capability in CUDA_ARCHS (a V100 needs CUDA 12)");
    else if (result == cudaErrorNoDevice)
        sbn_error_append(error, "; see whether nvidia-smi lists one, and CUDA_VISIBLE_DEVICES "
                                "leaves one");
}

sbn_status sbn_cuda_status(cudaError_t result, const char *action)
{
    if (result == cudaSuccess)
        return SBN_OK;
    sbn_error_set(sbn_thread_error(), SBN_ERR_CUDA, "cannot %s: %s (CUDA error %d)", action,
                  cudaGetErrorString(result), (int)result);
    append_remedy(sbn_thread_error(), result);
    return SBN_ERR_CUDA;
}
