/* Seeded random numbers. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

struct random {
    unsigned short state[3];
};

static inline double random_uniform(struct random *random)
{
    return erand48(random->state);
}

static inline struct random random_from(uint32_t seed)
{
    /* Spread, since neighbouring seeds would otherwise start alike. */
    uint32_t spread = seed * 2654435761U;
    struct random random = {
        {(unsigned short)seed, (unsigned short)spread, (unsigned short)(spread >> 16)}};
    random_uniform(&random);
    return random;
}

static inline int random_below(struct random *random, int limit)
{
    return (int)(random_uniform(random) * limit);
}

static inline double random_normal(struct random *random)
{
    double radius = sqrt(-2 * log(1 - random_uniform(random)));
    return radius * cos(2 * M_PI * random_uniform(random));
}
