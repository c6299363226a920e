#include "daemon/peers/greeting.h"

#include "proto/text.h"

void wire_greeting(struct wire *wire, struct greeting *greeting)
{
    wire_field(wire, &greeting->oldest);
    wire_field(wire, &greeting->newest);
    wire_text(wire, greeting->release, sizeof greeting->release);
    wire_text(wire, greeting->host, sizeof greeting->host);
    wire_field(wire, &greeting->port);
    wire_field(wire, &greeting->instance);
    wire_field(wire, &greeting->transport);
}

const char *transport_name(enum transport_kind transport)
{
    if (transport == TRANSPORT_UCX)
        return "ucx";
    return transport == TRANSPORT_NCCL ? "nccl" : "unknown";
}

sbn_status greeting_check(const struct greeting *ours, const struct greeting *theirs,
                          const char *who, struct sbn_error *error)
{
    if (theirs->newest < ours->oldest || theirs->oldest > ours->newest)
        return sbn_fail(error, SBN_ERR_VERSION,
                        "%s runs syncbnd %s, which speaks cluster protocol versions %u to %u, and "
                        "%s runs %s, which speaks %u to %u; upgrade the older one",
                        who, SBN_PRINTABLE(theirs->release), theirs->oldest, theirs->newest,
                        ours->host, ours->release, ours->oldest, ours->newest);
    if (theirs->transport != ours->transport)
        return sbn_fail(error, SBN_ERR_NETWORK,
                        "%s has transport = %s, and %s has transport = %s; give all nodes the same",
                        who, transport_name(theirs->transport), ours->host,
                        transport_name(ours->transport));
    return SBN_OK;
}
