/* Access to words that another process or a GPU shares. The layouts are plain integers, since CUDA
 * reads the same headers. */
#pragma once

/* Everything written before a store is visible to whoever loads its value. */
#define sbn_load_seq_cst(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
#define sbn_store_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)

/* Also visible before this thread's next load. Where each of two sides announces one word and then
 * loads the other's, at least one of them sees the news. */
#define sbn_store_seq_cst(word, value) __atomic_store_n(word, value, __ATOMIC_SEQ_CST)

/* Keeps later loads behind earlier plain ones. ThreadSanitizer does not know fences. */
#ifdef __SANITIZE_THREAD__
#define sbn_acquire_fence() __asm__ volatile("" ::: "memory")
#else
#define sbn_acquire_fence() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#endif
