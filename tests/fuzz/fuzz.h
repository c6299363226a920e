/* libFuzzer calls this with each input. A target aborts if what a parser promises does not hold. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define HOLDS(condition) ((condition) ? (void)0 : abort())

/* Takes bytes from the input's front, and zeros once it has run out. */
static inline void take(const uint8_t **data, size_t *size, void *into, size_t wanted)
{
    size_t have = wanted < *size ? wanted : *size;
    memset(into, 0, wanted);
    memcpy(into, *data, have);
    *data += have;
    *size -= have;
}
