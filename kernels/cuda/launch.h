/* The CUDA kernels, as C sees them. Each call enqueues its kernel on the current device. */
#pragma once

#include "kernels/cuda/call.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loads every kernel. Loading one at its first launch would wait for a kernel that is polling. Also
 * tells whether this GPU lets a kernel's launch overlap the end of the kernel before it. */
cudaError_t sbn_cuda_preload(bool with_words, bool *overlaps);

/* The reducing pass. In training it posts the request with a fence, and may collect the reply. A
 * kernel that counts a mask's valid positions comes before it in forward. */
cudaError_t sbn_cuda_reduce(const struct sbn_cuda_call *call, cudaStream_t stream);
cudaError_t sbn_cuda_collect(const struct sbn_cuda_call *call, cudaStream_t stream);

/* Up to here, the reducing kernel collects a reply as fast as a kernel of its own would. */
enum { SBN_CUDA_NARROW_CHANNELS = SBN_CUDA_THREADS };

/* The transforming pass, and the update of the running statistics. It may have neither to do. */
cudaError_t sbn_cuda_transform(const struct sbn_cuda_call *call, cudaStream_t stream);

/* A training call whose exchange is in words. If it is one launch, it stores a `signal` other than
 * 0 in the segment at its end. Otherwise it stands for sbn_cuda_reduce. */
cudaError_t sbn_cuda_train(const struct sbn_cuda_call *call, uint64_t signal, bool *is_one_launch,
                           cudaStream_t stream);
cudaError_t sbn_cuda_collect_words(const struct sbn_cuda_call *call, cudaStream_t stream);

/* Holds the stream until the segment, as the device sees it, has this signal or a later one. */
cudaError_t sbn_cuda_follow(const struct sbn_segment *segment, uint64_t signal,
                            cudaStream_t stream);

#ifdef __cplusplus
}
#endif
