/* The GPU, real or simulated, for tests. */
#pragma once

#include "tests/support/device.h"

#include <cuda_runtime_api.h>

#define EXPECT_CUDA(call) expect_cuda(__FILE__, __LINE__, call)
void expect_cuda(const char *file, int line, cudaError_t result);

/* Copies wait for the whole device. */
extern const struct device cuda_device;

/* Asked in a child process, since CUDA does not survive a fork. */
int count_gpus(void);

bool is_simulated(void);

/* Whether SYNCBN_CUDA_EXCHANGE asks for the exchange in words. */
bool uses_words(void);

cudaStream_t create_stream(void);
