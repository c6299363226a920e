/* Names each GPU in a line, or says why there is none and fails. */
#include <cuda_runtime_api.h>
#include <stdio.h>

int main(void)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    for (int device = 0; device < count && result == cudaSuccess; device++) {
        struct cudaDeviceProp gpu;
        result = cudaGetDeviceProperties(&gpu, device);
        if (result == cudaSuccess)
            printf("%s, with %d multiprocessors\n", gpu.name, gpu.multiProcessorCount);
    }
    if (result != cudaSuccess)
        fprintf(stderr, "There is no usable GPU here: %s.\n", cudaGetErrorString(result));
    return result != cudaSuccess;
}
