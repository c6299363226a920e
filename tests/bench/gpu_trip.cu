#include "tests/bench/gpu_trip.h"

#include "kernels/cuda/batches.cuh"
#include "kernels/cuda/ptx.cuh"

#include <cuda_runtime.h>

static constexpr int kThreads = 256;
static constexpr uint64_t kLongestWaitNs = 20'000'000'000;

static __global__ void trip_kernel(trip trip)
{
    if (!trip.mailbox)
        return;
    const int share = trip.channels / trip.blocks, start = (int)blockIdx.x * share;
    const int first = start + (int)threadIdx.x, end = start + share;
    for (int channel = first; channel < end; channel += kThreads)
        store_word(&trip.mailbox->request[channel], trip.number);
    const uint64_t started = device_nanoseconds();
    for (bool is_missing = true; is_missing && device_nanoseconds() - started < kLongestWaitNs;) {
        is_missing = false;
        load_in_batches<TRIP_MOST_CHANNELS / kThreads>(
            first, end, kThreads,
            [&](int channel) { return load_pair(&trip.mailbox->reply[2 * channel]); },
            [&](int, WordPair pair) {
                is_missing |= pair.first != trip.number || pair.second != trip.number;
            });
    }
}

cudaError_t bare_trip(trip trip, cudaStream_t stream)
{
    const cudaLaunchConfig_t config = {dim3(trip.blocks), dim3(kThreads), 0, stream, nullptr, 0};
    return cudaLaunchKernelEx(&config, trip_kernel, trip);
}
