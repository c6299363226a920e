/* Kernels that hold up their streams. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It runs until `*release`, in pinned memory, is not 0, or for `longest_ns`. */
cudaError_t hold_stream(const uint64_t *release, uint64_t longest_ns, cudaStream_t stream);

/* Each block takes a whole multiprocessor, sets its word of `started`, and runs until `*release`.
 */
cudaError_t hold_multiprocessors(int blocks, uint64_t *started, const uint64_t *release,
                                 cudaStream_t stream);

#ifdef __cplusplus
}
#endif
