/* The batches that the kernel benchmarks time. */
#pragma once

#include "tests/support/device.h"

enum { SHAPE_MOST_CHANNELS = 2048 };

/* Each dtype, layout and shape in turn, with as many images as fit `bytes`. False past the last. */
bool bench_batch(int index, size_t bytes, syncbn_batch *batch);

size_t batch_bytes(const syncbn_batch *batch);

#define BATCH_NAME(batch) batch_name(batch, (char[64]){0})
const char *batch_name(const syncbn_batch *batch, char out[64]);

void fill_with_noise(void *memory, size_t bytes, syncbn_dtype dtype);

/* Checks a small batch of the same kind against the oracle, so that no wrong kernel is timed. */
void check_small_version(syncbn_group *group, const struct device *device,
                         const syncbn_batch *batch);
