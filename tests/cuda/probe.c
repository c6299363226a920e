/* Names the GPU, or says why there is none and fails. */
#include <cuda_runtime_api.h>
#include <stdio.h>

int main(void)
{
    struct cudaDeviceProp gpu;
    cudaError_t result = cudaGetDeviceProperties(&gpu, 0);
    if (result != cudaSuccess) {
        fprintf(stderr, "There is no usable GPU here: %s.\n", cudaGetErrorString(result));
        return 1;
    }
    printf("%s, with %d multiprocessors\n", gpu.name, gpu.multiProcessorCount);
    return 0;
}
