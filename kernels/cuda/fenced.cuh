// The fenced exchange: the rank's side of the handshake in proto/mailbox.h, on a GPU.
//
// Normally: one block reads the segment's counter while the others reduce. The last block to finish
// copies the request to the segment and publishes it. That block, or a kernel of a few blocks for a
// wide layer, polls for the reply and stores it in device memory. Whatever can wait is left to the
// transforming kernel. Nothing here comes from the host's count of calls, so a captured graph
// replays correctly.
//
// If the group is broken, the results are NaN. The segment keeps the failure, so later calls post
// nothing and write NaN at once. The host keeps the time and breaks the group at its timeout, since
// a GPU cannot tell that its job is suspended.
#pragma once

#include "kernels/cuda/tile_totals.cuh"

__device__ inline bool is_broken(const sbn_segment *segment)
{
    return load_fresh(&segment->rank.abandoned);
}

// For one thread.
__device__ inline void number_exchange(const sbn_cuda_call &call)
{
    uint64_t posted = load_fresh(&call.segment->rank.posted);
    bool broken = is_broken(call.segment);
    call.workspace->batches = sbn_batches_before(&call.layer);
    call.workspace->sequence = broken ? 0 : posted + 1;
    call.workspace->has_polled = false;
}

// For the whole block. Returns whether it is the last, and so has the whole request before it.
template <bool kBackward>
__device__ inline bool stage(const sbn_cuda_call &call, const Total &total)
{
    if (total.channel >= 0) {
        double *payload = call.workspace->payload + total.channel;
        payload[sbn_array_offset(call.request.channels, SBN_SUM)] = total.sums.sum;
        payload[sbn_array_offset(call.request.channels, SBN_DOT)] = total.sums.dot;
        if (!kBackward)
            payload[sbn_array_offset(call.request.channels, SBN_SHIFT)] = total.shift;
    }
    return comes_last(&call.workspace->call_tickets, call.plan.tiles + 1);
}

// Posts nothing if `sequence` is 0. The first loads do not wait for that number.
__device__ inline void post(const sbn_cuda_call &call, uint64_t sequence)
{
    const sbn_header &request = call.request;
    const uint64_t count = count_valid(call.layer);
    sbn_slot *slot = sbn_request_slot(call.segment, sequence);
    auto *from = reinterpret_cast<const double2 *>(call.workspace->payload);
    load_in_batches<8>((int)threadIdx.x,
                       (int)sbn_array_offset(request.channels, request.arrays) / 2,
                       SBN_CUDA_THREADS, [&](int i) { return __ldcg(&from[i]); },
                       [&](int i, double2 pair) {
                           if (sequence != 0)
                               reinterpret_cast<double2 *>(slot->payload)[i] = pair;
                       });
    // The worker ignores the sums of a rank whose count is 0.
    const size_t at = threadIdx.x * sizeof(uint64_t);
    if (sequence != 0 && at < sbn_header_size(&request))
        reinterpret_cast<uint64_t *>(&slot->header)[threadIdx.x] =
            at == offsetof(sbn_header, count)
                ? count
                : reinterpret_cast<const uint64_t *>(&request)[threadIdx.x];
    if (sequence != 0 && threadIdx.x == 0)
        slot->sequence = sequence;

    // The worker must see every thread's stores before the number.
    __syncthreads();
    if (sequence != 0 && threadIdx.x == 0)
        store_release_system(&call.segment->rank.posted, sequence);
}

// For one thread.
__device__ inline bool poll(const sbn_cuda_call &call, uint64_t sequence)
{
    constexpr unsigned kPollsPerCheck = 16;
    sbn_segment *segment = call.segment;
    for (unsigned polls = 1; load_acquire_system(&segment->worker.replied) != sequence; polls++) {
        // The reply may have come since the last look, and then it counts.
        if (polls % kPollsPerCheck == 0 && is_broken(segment)) {
            __threadfence_system();
            return load_acquire_system(&segment->worker.replied) == sequence;
        }
    }
    return true;
}

// For one thread. Returns whether the reply has come.
__device__ inline bool await_reply(const sbn_cuda_call &call, uint64_t sequence)
{
    if (sequence != 0 && poll(call, sequence))
        return true;
    call.workspace->sequence = 0;
    store_fresh(&call.segment->rank.gpu_wrote_nan, 1U);
    return false;
}

// For one thread of each block. Only the first to come polls the host, since reads of one line of
// its memory take turns, at a microsecond each.
__device__ inline bool await_reply_together(const sbn_cuda_call &call)
{
    sbn_cuda_workspace *workspace = call.workspace;
    if (take_ticket(&workspace->call_tickets, gridDim.x - 1) == 0) {
        const bool replied = await_reply(call, load_fresh(&workspace->sequence));
        store_release_device(&workspace->has_polled, true);
        return replied;
    }
    while (!load_acquire_device(&workspace->has_polled)) {
    }
    return load_fresh(&workspace->sequence) != 0;
}

// For the whole block, each of whose threads takes channels first, first + step and so on. One of
// them has seen the reply, if there is one. The forward reply's means and invstds go to `saved`,
// and the rest takes the request's place in the workspace.
template <bool kBackward>
__device__ inline void collect(const sbn_cuda_call &call, bool has_seen, int first, int step)
{
    constexpr int kArrays = kBackward ? 2 : 3;
    const int channels = call.layer.tensors.channels;
    sbn_slot *reply = &call.segment->reply;

    // No thread may read the reply before the one that polls has seen its number.
    const bool replied = __syncthreads_or(has_seen);
    // No sooner: the next kernel would fill the GPU, and a peer may be waiting for other work here.
    let_next_kernel_start();
    const uint64_t count = replied && first == 0 ? load_fresh(&reply->header.count) : 0;
#pragma unroll 1
    for (int channel = first; channel < channels; channel += step) {
        double values[kArrays];
#pragma unroll
        for (int array = 0; array < kArrays; array++)
            values[array] = replied ? load_fresh(sbn_array(reply, channels, array) + channel) : NAN;
#pragma unroll
        for (int array = 0; array < kArrays; array++) {
            double *to = kBackward || array == SBN_VARIANCE
                             ? call.workspace->payload + sbn_array_offset(channels, array)
                             : call.layer.saved + array * channels;
            to[channel] = values[array];
        }
    }
    if (first == 0)
        call.workspace->count = count;
}

// A multiprocessor reads the host's memory at a fraction of the bus's speed, so several share a
// wide reply.
static __global__ void __launch_bounds__(SBN_CUDA_THREADS)
    collect_kernel(const __grid_constant__ sbn_cuda_call call)
{
    const int first = (int)(blockIdx.x * blockDim.x + threadIdx.x),
              step = (int)(gridDim.x * blockDim.x);
    wait_for_earlier_kernel();
    const bool has_seen = threadIdx.x == 0 && await_reply_together(call);
    if (call.layer.backward)
        collect<true>(call, has_seen, first, step);
    else
        collect<false>(call, has_seen, first, step);
}
