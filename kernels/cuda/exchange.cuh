// The rank's side of the handshake in proto/handshake.h, for one block of a kernel.
//
// Normally: one block reads the segment's counter while the others reduce. The last block to finish
// copies the request to the segment, publishes it, polls for the reply and stores it in device
// memory. Nothing here comes from the host's count of calls, so a captured graph replays correctly.
//
// If the group is broken, or the reply does not come in time, the results are NaN. The segment
// keeps the failure, so later calls post nothing and write NaN at once.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

// A load that goes to the host's memory each time.
template <typename T>
__device__ inline T load_fresh(const T *word)
{
    return *static_cast<const volatile T *>(word);
}

__device__ inline bool is_broken(const sbn_segment *segment)
{
    // No short circuit: the two loads cross the bus together.
    return load_fresh(&segment->rank.abandoned) | load_fresh(&segment->rank.gpu_timed_out);
}

// For one thread.
__device__ inline void number_exchange(const sbn_cuda_call &call)
{
    uint64_t posted = load_fresh(&call.segment->rank.posted);
    call.workspace->sequence = is_broken(call.segment) ? 0 : posted + 1;
}

__device__ inline void post(const sbn_cuda_call &call, uint64_t sequence)
{
    const sbn_header &request = call.request;
    sbn_slot *slot = sbn_request_slot(call.segment, sequence);
    if (threadIdx.x * sizeof(uint64_t) < sbn_header_size(&request))
        reinterpret_cast<uint64_t *>(&slot->header)[threadIdx.x] =
            reinterpret_cast<const uint64_t *>(&request)[threadIdx.x];

    const double *__restrict__ from = call.workspace->payload;
    double *__restrict__ to = slot->payload;
    int length = (int)sbn_array_offset(request.channels, request.arrays);
#pragma unroll 4
    for (int i = (int)threadIdx.x; i < length; i += SBN_CUDA_THREADS)
        to[i] = __ldcg(&from[i]);

    // The worker must see every thread's stores before the number.
    __syncthreads();
    if (threadIdx.x == 0)
        store_release_system(&call.segment->rank.posted, sequence);
}

// For one thread.
__device__ inline bool poll(const sbn_cuda_call &call, uint64_t sequence)
{
    constexpr unsigned kPollsPerCheck = 16;
    sbn_segment *segment = call.segment;
    uint64_t started = device_nanoseconds();
    for (unsigned polls = 1; load_acquire_system(&segment->worker.replied) != sequence; polls++) {
        if (polls % kPollsPerCheck)
            continue;
        // The reply may have come since the last look, and then it counts.
        if (is_broken(segment)) {
            __threadfence_system();
            return load_acquire_system(&segment->worker.replied) == sequence;
        }
        // Signed, since the driver may set the timer back.
        if ((int64_t)(device_nanoseconds() - started) > (int64_t)call.patience_ns) {
            *static_cast<volatile uint32_t *>(&segment->rank.gpu_timed_out) = 1;
            return false;
        }
    }
    return true;
}

// Calls use(channel, values) with each channel's place in the reply's first kArrays arrays.
template <int kArrays, typename Use>
__device__ inline void read_reply(const sbn_cuda_call &call, bool replied, Use use)
{
    // Each load is a trip over the bus, so several start before any is used.
    constexpr int kBatch = 4;
    const int channels = call.layer.tensors.channels;
    for (int first = (int)threadIdx.x; first < channels; first += kBatch * SBN_CUDA_THREADS) {
        double values[kBatch][kArrays];
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            int channel = first + i * SBN_CUDA_THREADS;
#pragma unroll
            for (int array = 0; array < kArrays; array++)
                values[i][array] =
                    replied && channel < channels
                        ? load_fresh(sbn_array(&call.segment->reply, channels, array) + channel)
                        : (double)NAN;
        }
#pragma unroll
        for (int i = 0; i < kBatch; i++)
            if (first + i * SBN_CUDA_THREADS < channels)
                use(first + i * SBN_CUDA_THREADS, values[i]);
    }
}

__device__ inline void collect(const sbn_cuda_call &call, uint64_t sequence)
{
    const sbn_layer &layer = call.layer;
    // No thread may read the reply before the one that polls has seen its number.
    bool replied = __syncthreads_or(threadIdx.x == 0 && sequence != 0 && poll(call, sequence));
    uint64_t count = replied ? load_fresh(&call.segment->reply.header.count) : 0;

    if (layer.backward) {
        read_reply<2>(call, replied, [&](int channel, const double *sums) {
            double per_value = 1 / (double)count;
            call.workspace->means[channel] = {sums[SBN_SUM] * per_value, sums[SBN_DOT] * per_value};
        });
        return;
    }
    read_reply<3>(call, replied, [&](int channel, const double *stats) {
        sbn_store_statistics(&layer, sbn_update_of(&layer, count), channel, stats[SBN_MEAN],
                             stats[SBN_INVSTD], stats[SBN_VARIANCE]);
    });
    __syncthreads();
    if (threadIdx.x == 0 && replied && layer.batches)
        ++*layer.batches;
}
