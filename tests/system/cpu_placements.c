/* Every rank on the host, once for each variant of the CPU kernels. */
#include "kernels/cpu/variants.h"
#include "tests/support/device.h"

#include <stdlib.h>

static bool available(const struct placement *placement)
{
    return sbn_cpu_variant(placement->name) != NULL;
}

static const struct device *enter(const struct placement *placement, int rank)
{
    setenv("SYNCBN_CPU", placement->name, 1);
    return &host_device;
}

const struct placement *placement_at(int index)
{
    static struct placement placement;
    placement = (struct placement){sbn_cpu_variants[index].name, available, enter};
    return placement.name ? &placement : NULL;
}
