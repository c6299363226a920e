/* The floor of an exchange from a GPU: the same bytes there and back, through mapped memory. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdalign.h>
#include <stdint.h>

enum { TRIP_CHANNELS = 256, TRIP_VALUES = 3 * TRIP_CHANNELS };

struct trip_mailbox {
    alignas(128) uint64_t asked;
    alignas(128) uint64_t answered;
    alignas(128) double request[TRIP_VALUES];
    double reply[TRIP_VALUES];
};

#ifdef __cplusplus
extern "C" {
#endif

/* `memory` is on the device, and holds the values and then a counter. With no mailbox, the kernel
 * returns at once. */
cudaError_t bare_trip(struct trip_mailbox *mailbox, double *memory, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
