/* A group's figures on this node: read from its workers, compared by its coordinator. No I/O but
 * peer.h. */
#pragma once

#include "daemon/peers/dispatch.h"

struct group;

struct reading {
    uint64_t at, exchanges;
    uint64_t waited_ns[SBN_MAX_NODE_RANKS];
};

/* Start it from zeros. */
struct meter {
    struct counts seen; /* of the present worker */
    uint64_t exchanges;

    /* Rates are taken from `older` to now. The two move on with the coordinator's rounds. */
    struct reading older, newer;

    struct non_finite non_finite[DIRECTIONS];
    uint16_t shares[SBN_MAX_NODE_RANKS]; /* as last sent */
    struct pace pace;
    uint64_t paced_at;
};

/* For a new worker. */
void meter_restart(struct meter *meter, uint64_t now);

/* Adds what the worker has counted since to the daemon's totals. Tells the coordinator at once of a
 * value that is not finite. */
void meter_read(struct group *group);

void meter_answer(struct group *group, uint64_t round, uint64_t now);
void meter_take_pace(struct group *group, const struct pace *pace, uint64_t now);

/* Exchanges a second, lately. */
double meter_rate(const struct meter *meter, uint64_t now);

/* NULL unless the coordinator has compared the ranks lately. */
const struct pace *meter_pace(const struct group *group, uint64_t now);
