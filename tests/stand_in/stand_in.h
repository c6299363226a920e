/* Stand-ins for the CUDA driver and NCCL, for testing the transport without a GPU. They keep the
 * awkward parts of the contracts, and abort on misuse.
 *
 * CUDA_STAND_IN: "no-gpu", "other-gpus" or "exclusive".
 * NCCL_STAND_IN: "init-fails", "gathers-fail", or "fails-once" with NCCL_STAND_IN_AT, the exchange.
 * NCCL_STAND_IN_PRY: a file that it tries to read, saying how that went. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "runtime error in a stand-in: %s\n", #condition), abort()))

static inline bool is_set_to(const char *variable, const char *value)
{
    const char *actual = getenv(variable);
    return actual && strcmp(actual, value) == 0;
}

struct stand_in_stream {
    bool busy;
};

bool stand_in_is_pinned(const void *memory, size_t size);
bool stand_in_has_context(void);
