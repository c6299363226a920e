/* How a worker's totals reach the other nodes. A worker has one transport for its whole life, and
 * never closes it: closing can hang, so the daemon kills the process instead.
 *
 * SBN_ERR_NETWORK means that another try may work. Any other failure fails the group. No call may
 * wait for another node. */
#pragma once

#include "daemon/protocol/protocol.h"
#include "daemon/worker/transport/partial.h"

struct transport {
    /* Loads and starts what it needs. Nothing may come in from the network yet. */
    sbn_status (*load)(const struct worker_config *config, struct sbn_error *error);

    /* From here on the process is confined. */
    sbn_status (*get_address)(struct worker_address *address, struct sbn_error *error);

    /* Lets `remotes` in, and prepares for exchange `sequence`. The array must last. */
    void (*admit)(const struct remote_worker *remotes, int count, uint64_t sequence);

    /* Called again and again until it sets *connected. */
    sbn_status (*connect)(bool *connected, struct sbn_error *error);

    /* `own` stays as it is until `progress` has given the total. */
    sbn_status (*start)(const struct partial *own, struct sbn_error *error);

    /* Sets *total once for each start, and otherwise NULL. */
    sbn_status (*progress)(const struct partial **total, struct sbn_error *error);

    /* Returns a descriptor that may become readable when `progress` has work, or one of these. It
     * only shortens a nap: UCX gives one for EFA too, where no event ever comes. */
    int (*prepare_to_sleep)(void);
};

enum { TRANSPORT_HAS_NO_EVENTS = -1, TRANSPORT_HAS_WORK = -2 };

extern const struct transport ucx_transport, nccl_transport;
