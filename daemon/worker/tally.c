#include "daemon/worker/tally.h"

#include "proto/atomic.h"
#include "proto/merge.h"

#include <sys/param.h>

/* Shorter waits are not worth comparing names for. */
#define COSTLY_FROM (SBN_MILLISECOND / 10)

/* Weights halve whenever this bit of the clock flips: every 4.3 s. */
enum { FADE_BIT = 32 };

static void count(uint64_t *counter, uint64_t more)
{
    sbn_store(counter, *counter + more);
}

bool tally_values(const struct hub *hub, const struct partial *total)
{
    struct figures *figures = &hub->board->worker.figures;
    if (sbn_find_non_finite(&total->header, total->payload) < 0)
        return false;
    count(&figures->counts.non_finite, 1);
    struct non_finite *first = &figures->non_finite[total->header.operation == SBN_OP_SUMS];
    for (int rank = 0; rank < hub->size && !first->sequence; rank++) {
        const struct sbn_header *request = &hub->ranks[rank].request;
        int channel = sbn_find_non_finite(
            request, sbn_request_slot(hub->segments[rank], hub->sequence)->payload);
        if (channel < 0)
            continue;
        first->rank = rank;
        first->channel = channel;
        first->request = *request;
        sbn_store(&first->sequence, hub->sequence);
        return true;
    }
    return false;
}

static void fade(struct figures *figures, uint64_t now)
{
    uint64_t halvings = MIN((now >> FADE_BIT) - figures->faded_in, 63);
    if (halvings == 0)
        return;
    figures->faded_in = now >> FADE_BIT;
    sbn_store(&figures->costliest.weight, figures->costliest.weight >> halvings);
    for (int set = 0; set < LAYER_SETS; set++)
        for (int place = 0; place < LAYERS_PER_SET; place++)
            figures->layers[set][place].weight >>= halvings;
}

/* In a full set, a newcomer takes the lightest layer's place. */
static uint64_t *weight_of(struct figures *figures, const struct sbn_header *request)
{
    uint64_t key = hub_layer_hash(request);
    struct layer_weight *set = figures->layers[key % LAYER_SETS], *lightest = set;
    for (struct layer_weight *layer = set; layer < set + LAYERS_PER_SET; layer++) {
        if (layer->key == key)
            return &layer->weight;
        lightest = layer->weight < lightest->weight ? layer : lightest;
    }
    *lightest = (struct layer_weight){key, 0};
    return &lightest->weight;
}

static void blame_layer(struct figures *figures, const struct sbn_header *request, uint64_t latency,
                        uint64_t now)
{
    fade(figures, now);
    uint64_t weight = *weight_of(figures, request) += latency;
    if (weight <= figures->costliest.weight)
        return;
    memcpy(&figures->costliest.request, request, sbn_header_size(request));
    sbn_store(&figures->costliest.weight, weight);
}

void tally_times(const struct hub *hub, uint64_t now)
{
    struct figures *figures = &hub->board->worker.figures;
    struct counts *counts = &figures->counts;
    const struct attendance *first = hub->ranks;
    for (int rank = 1; rank < hub->size; rank++)
        first = hub->ranks[rank].posted_at < first->posted_at ? &hub->ranks[rank] : first;
    for (int rank = 0; rank < hub->size; rank++) {
        count(&counts->ranks[rank].waited_ns, now - hub->ranks[rank].posted_at);
        count(&counts->ranks[rank].awaited_ns, hub->ranks[rank].posted_at - first->posted_at);
    }
    uint64_t latency = now - first->posted_at;
    int bucket = 0;
    while (latency > latency_bounds[bucket])
        bucket++;
    count(&counts->latencies[bucket], 1);
    count(&counts->latency_ns, latency);
    if (latency >= COSTLY_FROM && first->request.operation != SBN_OP_SIT_OUT)
        blame_layer(figures, &first->request, latency, now);
}
