#include "tests/sim/bus.h"

#include "tests/sim/block.h"
#include "tests/sim/device.h"

struct sim_store {
    uint64_t *word, value;
    unsigned ticks_left;
};

void sim_bus_send(struct sim_bus *bus, uint64_t *word, uint64_t value)
{
    if (bus->count == bus->room) {
        bus->room = 2 * bus->room + 256;
        bus->stores = reallocarray(bus->stores, bus->room, sizeof *bus->stores);
        SIM_REQUIRE(bus->stores);
    }
    bus->stores[bus->count++] =
        (struct sim_store){word, value, sim_random_below(bus->lateness + 1)};
}

void sim_bus_tick(struct sim_bus *bus)
{
    for (size_t i = bus->count; i-- > 0;) {
        struct sim_store *store = &bus->stores[i];
        if (store->ticks_left-- > 0)
            continue;
        __atomic_store_n(store->word, store->value, __ATOMIC_RELAXED);
        *store = bus->stores[--bus->count];
    }
}

void sim_bus_flush(struct sim_bus *bus)
{
    while (bus->count > 0)
        sim_bus_tick(bus);
    free(bus->stores);
    *bus = (struct sim_bus){.lateness = bus->lateness};
}
