// The one file of the kernels that the simulator replaces: a few instructions of assembly.
#pragma once

#include "proto/util/atomic.h"
#include "proto/util/clock.h"
#include "tests/sim/kernel.h"

#include <math.h>

template <typename T>
inline T load_fresh(const T *word)
{
    return *static_cast<const volatile T *>(word);
}

template <typename T>
inline void store_fresh(T *word, T value)
{
    *static_cast<volatile T *>(word) = value;
}

struct alignas(16) WordPair {
    uint64_t first, second;
};

inline uint64_t load_word(const uint64_t *word)
{
    sim_poll();
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

inline WordPair load_pair(const uint64_t *words)
{
    assert(reinterpret_cast<uintptr_t>(words) % sizeof(WordPair) == 0);
    uint64_t values[2];
    sim_load_relaxed(words, values);
    return {values[0], values[1]};
}

inline void store_word(uint64_t *word, uint64_t value)
{
    sim_store_relaxed(word, value);
}

inline void store_pair(uint64_t *words, WordPair pair)
{
    assert(reinterpret_cast<uintptr_t>(words) % sizeof(WordPair) == 0);
    sim_store_relaxed(&words[0], pair.first);
    sim_store_relaxed(&words[1], pair.second);
}

inline uint64_t load_acquire_system(const uint64_t *word)
{
    sim_poll();
    return sbn_load_seq_cst(word);
}

// The pause lets the worker act at once, as it could on a GPU that had published too early.
inline void store_release_system(uint64_t *word, uint64_t value)
{
    sim_land_stores();
    sbn_store_release(word, value);
    sim_poll();
}

inline unsigned load_acquire_device(const unsigned *word)
{
    sim_poll();
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

inline void store_release_device(unsigned *word, unsigned value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

inline unsigned take_ticket(unsigned *tickets, unsigned last)
{
    unsigned before = __atomic_load_n(tickets, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(tickets, &before, before >= last ? 0 : before + 1, true,
                                        __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
    }
    return before;
}

inline void count_up_to(unsigned *counter, unsigned last)
{
    take_ticket(counter, last);
}

inline void prefetch(const void *) {}

// The GPU's are off in the last places, and so are these.
inline float rough_exp2(float value)
{
    return exp2f(value) * (1 + 0x1p-22F);
}

inline float rough_reciprocal(float value)
{
    return 1 / value * (1 + 0x1p-23F);
}

inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernel() {}

inline uint64_t device_nanoseconds()
{
    return sbn_now();
}
