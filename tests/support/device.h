/* Where a rank keeps its tensors, so that one test serves the host, the simulator and a GPU. */
#pragma once

#include "tests/support/expect.h"

struct device {
    syncbn_device kind;
    void *(*copy_in)(const void *host, size_t size); /* allocates */
    void (*copy_out)(void *host, const void *memory, size_t size);
    void (*release)(void *memory, size_t size);
};

/* Each allocation ends at a page that cannot be touched. */
extern const struct device host_device;

/* One way to put a job's ranks on devices. */
struct placement {
    const char *name;
    bool (*available)(const struct placement *placement);
    /* Called once, in the rank's process. */
    const struct device *(*enter)(const struct placement *placement, int rank);
};

/* Those that the program was linked with. Returns NULL past the last. */
const struct placement *placement_at(int index);
