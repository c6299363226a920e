// The control block: the one block of a kernel that has no tile. It posts the header, and alone
// decides how the exchange has ended. The exchange succeeds if the worker publishes the reply
// before the host abandons the group. The host keeps the time, since a GPU cannot tell that its job
// is suspended.
#pragma once

#include "kernels/cuda/batches.cuh"
#include "kernels/cuda/deferral.cuh"

// For the whole block. It is off the exchange's path, and the kernel's end publishes it.
__device__ inline void clear_relay(sbn_cuda_relay &relay)
{
    for (unsigned channel = threadIdx.x; channel < relay.channels; channel += SBN_CUDA_THREADS)
        relay.reply[2 * channel] = relay.reply[2 * channel + 1] = 0;
    if (threadIdx.x == 0) {
        relay.outcome[0] = relay.outcome[1] = 0;
        relay.deferring = relay.deferred_count = relay.taken = 0;
    }
}

// For one thread. Returns the word of the group's count, or 0 if the exchange has failed.
__device__ inline uint64_t await_publication(const sbn_cuda_call &call, Turn turn,
                                             uint64_t sequence)
{
    constexpr unsigned kPollsPerCheck = 16;
    sbn_segment *segment = call.segment;
    bool abandoned = false;
    for (unsigned polls = 1;; polls++) {
        const uint64_t count = load_word(&turn.on_host(call).count);
        const bool is_published = load_word(&segment->worker.replied) == sequence;
        if (is_published && count)
            return count;
        // It has looked once more, since a reply that came before the failure counts.
        if (abandoned && !is_published)
            return 0;
        abandoned = polls % kPollsPerCheck == 0 && load_fresh(&segment->rank.abandoned);
    }
}

// For the whole block, after a reply has been published. Calls use(channel, pair) for all of it.
template <typename Use>
__device__ inline void read_whole_reply(const sbn_cuda_call &call, Turn turn, Use use)
{
    auto load = [&](int channel) { return load_pair(&turn.on_host(call).reply[2 * channel]); };
    load_in_batches<4>((int)threadIdx.x, call.layer.tensors.channels, SBN_CUDA_THREADS, load,
                       [&](int channel, WordPair pair) {
                           while (!has_landed(pair))
                               pair = load(channel);
                           use(channel, pair);
                       });
}

// For the whole block. Waits for the end of the exchange, whose number is 0 if it was not posted.
// Thread 0 calls report(the word of the count, the layer's counter). Returns whether it succeeded.
template <typename Report>
__device__ inline bool end_exchange(const sbn_cuda_call &call, Turn turn, uint64_t sequence,
                                    Report report)
{
    clear_relay(call.workspace->relays[turn.next_slot()]);
    uint64_t count = 0;
    if (threadIdx.x == 0) {
        const int64_t batches = sbn_batches_before(&call.layer);
        count = sequence ? await_publication(call, turn, sequence) : 0;
        report(count, batches);
        turn.end(call, count);
        if (!count)
            store_fresh(&call.segment->rank.gpu_wrote_nan, 1U);
    }
    const bool replied = __syncthreads_or(count != 0);
    // No sooner: the next kernel would fill the GPU, and a peer may be waiting for other work here.
    let_next_kernel_start();
    return replied;
}

// For a call in one launch, whose tiles poll for their own channels.
__device__ inline void end_exchange_for_tiles(const sbn_cuda_call &call, Turn turn,
                                              uint64_t sequence)
{
    sbn_cuda_relay &relay = turn.relay(call);
    unsigned deferred = 0;
    if (threadIdx.x == 0)
        relay.channels = call.layer.tensors.channels;
    const bool replied = end_exchange(call, turn, sequence, [&](uint64_t count, int64_t batches) {
        if (count)
            store_pair(relay.outcome, {count, sbn_encode_count(batches)});
        deferred = close_deferrals(relay);
    });
    // A block that has deferred no longer polls for the others.
    if (__syncthreads_or(deferred > 0) && replied)
        read_whole_reply(call, turn, [&](int channel, WordPair pair) {
            store_pair(&relay.reply[2 * channel], pair);
        });
}

// For a call whose transform is another kernel. It leaves the reply where StoredReply finds it.
__device__ inline void end_exchange_for_next_kernel(const sbn_cuda_call &call, Turn turn,
                                                    uint64_t sequence)
{
    const sbn_layer &layer = call.layer;
    sbn_cuda_workspace *workspace = call.workspace;
    const int channels = layer.tensors.channels;
    auto keep = [&](int channel, WordPair pair) {
        const double first = sbn_decode_double(pair.first), second = sbn_decode_double(pair.second);
        if (layer.backward) {
            workspace->payload[sbn_array_offset(channels, SBN_SUM) + channel] = first;
            workspace->payload[sbn_array_offset(channels, SBN_DOT) + channel] = second;
        } else {
            layer.saved[channel] = first;
            layer.saved[channels + channel] = sbn_invstd_of(first, second, layer.eps);
            workspace->payload[sbn_array_offset(channels, SBN_VARIANCE) + channel] = second;
        }
    };
    const bool replied = end_exchange(call, turn, sequence, [&](uint64_t count, int64_t batches) {
        workspace->sequence = count ? sequence : 0;
        // The worker has divided backward's sums already.
        workspace->count = layer.backward ? 1 : sbn_decode_count(count);
        workspace->batches = batches;
    });
    if (replied)
        return read_whole_reply(call, turn, keep);
    for (int channel = (int)threadIdx.x; channel < channels; channel += SBN_CUDA_THREADS)
        keep(channel, failed_pair());
}
