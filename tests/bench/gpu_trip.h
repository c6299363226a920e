/* The floor of an exchange from a GPU: the bytes of fp16 words there and back, with no fence, no
 * header and no merge. A word has landed when it holds the trip's number. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdalign.h>
#include <stdint.h>

enum { TRIP_MOST_CHANNELS = 2048 };

struct trip_mailbox {
    alignas(128) uint64_t request[TRIP_MOST_CHANNELS];
    uint64_t reply[2 * TRIP_MOST_CHANNELS];
};

struct trip {
    struct trip_mailbox *mailbox; /* with none, the kernel returns at once */
    uint64_t number;
    int channels, blocks; /* each of which stores and polls an equal share */
};

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t bare_trip(struct trip trip, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
