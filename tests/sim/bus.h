/* A kernel's relaxed stores, on their way to memory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Start it from zeros, with `lateness` set. */
struct sim_bus {
    unsigned lateness; /* the most ticks that a store takes */
    struct sim_store *stores;
    size_t count, room;
};

void sim_bus_send(struct sim_bus *bus, uint64_t *word, uint64_t value);

/* Lands the stores that are due. */
void sim_bus_tick(struct sim_bus *bus);

/* Lands all, and frees its memory. */
void sim_bus_flush(struct sim_bus *bus);
