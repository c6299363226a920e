#include "tests/bench/exchanger.h"

#include <stdlib.h>

struct exchanger exchanger_create(syncbn_group *group, int channels)
{
    size_t size = (2 * channels + 8) * sizeof(double);
    struct exchanger exchanger = {group, channels, aligned_alloc(64, size),
                                  aligned_alloc(64, size)};
    EXPECT(exchanger.local && exchanger.global);
    for (int i = 0; i <= 2 * channels; i++)
        exchanger.local[i] = i < channels ? 4 : 10;
    return exchanger;
}

void exchanger_free(struct exchanger *exchanger)
{
    free(exchanger->local);
    free(exchanger->global);
}

void exchanger_reduce(void *argument)
{
    const struct exchanger *own = argument;
    syncbn_moments local = {own->channels, 2, own->local, own->local + own->channels, NULL};
    syncbn_stats global = {0, own->global, own->global + own->channels, NULL};
    EXPECT(syncbn_reduce(own->group, "layer1.0.bn1", &local, 0, &global) == SYNCBN_OK);
    EXPECT(global.mean[0] == 2 && global.invstd[own->channels - 1] == 1);
}
