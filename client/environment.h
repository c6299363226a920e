/* Settings that come from environment variables. A variable that is empty counts as not set. */
#pragma once

#include "client/error.h"
#include "kernels/cpu/variants.h"

/* `seconds` if it is not 0, then SYNCBN_TIMEOUT, then the default. */
sbn_status sbn_choose_timeout(double seconds, uint64_t *timeout_ns);

/* SYNCBN_GROUP, and the launcher's rank and size. */
sbn_status sbn_launch_settings(const char **id, int *rank, int *size);

/* The variant that SYNCBN_CPU names, or the fastest. The first choice stands for the process. */
sbn_status sbn_choose_cpu_variant(const struct sbn_cpu_variant **chosen);

/* From SYNCBN_CUDA_EXCHANGE, which is read anew each time. */
sbn_status sbn_choose_cuda_exchange(bool *uses_words);
