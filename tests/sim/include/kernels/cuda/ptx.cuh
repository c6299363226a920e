// The one file of the kernels that the simulator replaces: three instructions of assembly.
#pragma once

#include "proto/atomic.h"
#include "proto/clock.h"
#include "tests/sim/kernel.h"

inline uint64_t load_acquire_system(const uint64_t *word)
{
    sim_poll();
    return sbn_load(word);
}

// The pause lets the worker act at once, as it could on a GPU that had published too early.
inline void store_release_system(uint64_t *word, uint64_t value)
{
    sbn_store(word, value);
    sim_poll();
}

inline uint64_t device_nanoseconds()
{
    return sbn_now();
}
