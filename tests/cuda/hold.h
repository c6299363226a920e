/* A kernel that holds up its stream. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It runs until `*release`, in pinned memory, is not 0, or for `longest_ns`. */
cudaError_t hold_stream(const uint64_t *release, uint64_t longest_ns, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
