// The instructions that CUDA C++ has no function for. "System" accesses reach the host's memory.
#pragma once

#include <stdint.h>

// Accesses that go to memory each time, and order nothing.
template <typename T>
__device__ inline T load_fresh(const T *word)
{
    return *static_cast<const volatile T *>(word);
}

template <typename T>
__device__ inline void store_fresh(T *word, T value)
{
    *static_cast<volatile T *>(word) = value;
}

// The same, for the words of proto/words.h. A pair is one access, but only each word is atomic.
struct alignas(16) WordPair {
    uint64_t first, second;
};

__device__ inline uint64_t load_word(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

__device__ inline WordPair load_pair(const uint64_t *words)
{
    WordPair pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.first), "=l"(pair.second)
                 : "l"(words)
                 : "memory");
    return pair;
}

__device__ inline void store_word(uint64_t *word, uint64_t value)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

__device__ inline void store_pair(uint64_t *words, WordPair pair)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(words), "l"(pair.first), "l"(pair.second)
                 : "memory");
}

// Later loads by this block, after a barrier, see all that the writer wrote before this word.
__device__ inline uint64_t load_acquire_system(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

// Whoever sees this word sees all that this block wrote before its last barrier.
__device__ inline void store_release_system(uint64_t *word, uint64_t value)
{
    asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

// The same pair, between blocks.
__device__ inline unsigned load_acquire_device(const unsigned *word)
{
    unsigned value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

__device__ inline void store_release_device(unsigned *word, unsigned value)
{
    asm volatile("st.release.gpu.global.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

// Counts from 0 to `last` and starts again. It publishes what this block wrote before its last
// barrier, and sees what the earlier takers published.
__device__ inline unsigned take_ticket(unsigned *tickets, unsigned last)
{
    unsigned ticket;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(ticket)
                 : "l"(tickets), "r"(last)
                 : "memory");
    return ticket;
}

// It counts in the same way, but orders nothing and does not wait.
__device__ inline void count_up_to(unsigned *counter, unsigned last)
{
    asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" : : "l"(counter), "r"(last) : "memory");
}

__device__ inline void prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Each is one instruction, within two units in the last place, and takes a subnormal for zero.
__device__ inline float rough_exp2(float value)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

__device__ inline float rough_reciprocal(float value)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// From sm_90, the next kernel in the stream may start before this one ends, if it is launched so.
// It does once every block of this one has ended, or has called this.
__device__ inline void let_next_kernel_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Such a kernel must call this before it writes to global memory, or reads what the other writes.
__device__ inline void wait_for_earlier_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

__device__ inline uint64_t device_nanoseconds()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
