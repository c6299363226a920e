#include "tests/cuda/gpu.h"

#include "tests/support/process.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void expect_cuda(const char *file, int line, cudaError_t result)
{
    if (result != cudaSuccess)
        expect_failed(file, line, "CUDA error %d: %s", (int)result, cudaGetErrorString(result));
}

static void *copy_in(const void *host, size_t size)
{
    void *memory = NULL;
    EXPECT_CUDA(cudaMalloc(&memory, size));
    EXPECT_CUDA(cudaMemcpy(memory, host, size, cudaMemcpyDefault));
    EXPECT_CUDA(cudaStreamSynchronize(NULL));
    return memory;
}

static void copy_out(void *host, const void *memory, size_t size)
{
    EXPECT_CUDA(cudaDeviceSynchronize());
    EXPECT_CUDA(cudaMemcpy(host, memory, size, cudaMemcpyDefault));
}

static void release(void *memory, size_t size)
{
    EXPECT_CUDA(cudaDeviceSynchronize());
    EXPECT_CUDA(cudaFree(memory));
}

const struct device cuda_device = {SYNCBN_CUDA, copy_in, copy_out, release};

int count_gpus(void)
{
    static int known = -1;
    if (known >= 0)
        return known;
    pid_t child = fork_child();
    if (child == 0) {
        int count = 0;
        _exit(cudaGetDeviceCount(&count) == cudaSuccess ? count : 0);
    }
    int status = wait_for_child(child);
    known = status < 128 ? status : 0;
    return known;
}

bool is_simulated(void)
{
    return dlsym(RTLD_DEFAULT, "sim_calls");
}

bool uses_words(void)
{
    const char *name = getenv("SYNCBN_CUDA_EXCHANGE");
    return name && strcmp(name, "words") == 0;
}

cudaStream_t create_stream(void)
{
    cudaStream_t stream = NULL;
    EXPECT_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}
