// A tile's part of the reply, in a call of one launch. Reads of one line of the host's memory take
// turns, at a microsecond each. So one block polls each line, and repeats it in device memory for
// any others that need it.
#pragma once

#include "kernels/cuda/deferral.cuh"
#include "kernels/cuda/walk.cuh"

// For the whole block. It serves transform() and update_channel(), as StoredReply does.
class PolledReply
{
public:
    // `block` is whose tile it is.
    __device__ PolledReply(const sbn_cuda_call &call, const Tile &tile, Turn turn, int block)
        : call(call), tile(tile), turn(turn), block(block)
    {
    }

    // Returns false if the block has deferred its transform. A failed exchange gives NaN.
    __device__ bool await() const
    {
        const Advice end = turn.is_broken() ? kFailed : poll();
        if (end == kDeferred)
            return false;
        if (end == kFailed) {
            pairs_of_tile()[threadIdx.x] = failed_pair();
            __syncthreads();
        }
        let_next_kernel_start();
        return true;
    }

    __device__ double variance(int channel) const
    {
        return sbn_decode_double(pair_of(channel).second);
    }

    __device__ void find_statistics(const sbn_layer *layer, int channel, sbn_channel &values) const
    {
        if (layer->backward) {
            values.mean = sbn_mean(layer, channel);
            values.invstd = sbn_invstd(layer, channel);
        } else {
            values.mean = sbn_decode_double(pair_of(channel).first);
            values.invstd = sbn_invstd_of(values.mean, variance(channel), layer->eps);
        }
    }

    __device__ sbn_sums grad_means(int channel) const
    {
        const WordPair pair = pair_of(channel);
        return {sbn_decode_double(pair.first), sbn_decode_double(pair.second)};
    }

    // For any thread. The worker may yet die before it has answered the other tiles.
    __device__ sbn_outcome outcome() const
    {
        while (!turn.is_broken()) {
            const WordPair pair = load_pair(turn.relay(call).outcome);
            if (has_landed(pair))
                return {true, sbn_decode_count(pair.first), (int64_t)sbn_decode_count(pair.second)};
            if (Turn(call).is_broken())
                break;
        }
        return {false, 0, 0};
    }

private:
    enum Advice { kGoOn, kFailed, kDeferred };

    // A poll takes 0.4 to 1.2 microseconds, so the grid has several to start, and patience lasts
    // for two to five milliseconds.
    static constexpr unsigned kPollsPerCheck = 8, kPatientPolls = 4096;
    static constexpr int kLineChannels = 128 / sizeof(WordPair);

    const sbn_cuda_call &call;
    const Tile &tile;
    const Turn turn;
    const int block;

    __device__ WordPair pair_of(int channel) const
    {
        return pairs_of_tile()[channel - tile.first_channel];
    }

    __device__ bool is_own() const
    {
        return block == (int)blockIdx.x - 1;
    }

    // A line belongs to the first split of the tile that has its first channel.
    __device__ bool polls_the_host(int channel) const
    {
        const int start = channel / kLineChannels * kLineChannels - tile.first_channel;
        return is_own() && tile.split == 0 && start >= 0 && start < tile.channels &&
               channel < call.layer.tensors.channels;
    }

    // For one thread. A few blocks stay however long it takes, so that a late reply does not leave
    // the whole transform to one.
    __device__ Advice check(unsigned polls) const
    {
        if (Turn(call).is_broken())
            return kFailed;
        const bool is_impatient =
            polls >= kPatientPolls && block >= call.multiprocessors / SBN_CUDA_PATIENT_SHARE;
        const bool must_leave =
            is_own() && (is_impatient || must_make_room(call, polls / kPollsPerCheck));
        return must_leave && defer(turn.relay(call), block) ? kDeferred : kGoOn;
    }

    __device__ Advice poll() const
    {
        __shared__ Advice advice;
        const int channel = tile.first_channel + (int)threadIdx.x;
        const bool from_the_host = polls_the_host(channel);
        uint64_t *relayed = &turn.relay(call).reply[2 * channel];
        const uint64_t *source = from_the_host ? &turn.on_host(call).reply[2 * channel] : relayed;
        bool is_missing = from_the_host || (int)threadIdx.x < tile.channels;
#pragma unroll 1
        for (unsigned polls = 1;; polls++) {
            if (is_missing) {
                const WordPair pair = load_pair(source);
                is_missing = !has_landed(pair);
                pairs_of_tile()[threadIdx.x] = pair;
                if (!is_missing && from_the_host)
                    store_pair(relayed, pair);
            }
            if (!__syncthreads_or(is_missing))
                return kGoOn;
            if (polls % kPollsPerCheck != 0)
                continue;
            if (threadIdx.x == 0)
                advice = check(polls);
            __syncthreads();
            if (advice != kGoOn)
                return advice;
        }
    }
};
