#include "daemon/worker/stats.h"

#include "daemon/worker/payloads.h"

/* Shorter waits are not worth comparing names for. */
#define COSTLY_FROM (SBN_MILLISECOND / 10)

/* Weights halve whenever this bit of the clock flips: every 4.3 s. */
enum { FADE_BIT = 32 };

static void count(uint64_t *counter, uint64_t more)
{
    sbn_store_release(counter, *counter + more);
}

bool stats_count_non_finite(const struct local_ranks *local, enum sbn_operation operation)
{
    struct worker_stats *stats = &local->control->worker.stats;
    count(&stats->counts.non_finite, 1);
    struct non_finite *first = &stats->non_finite[operation == SBN_OP_SUMS];
    for (int rank = 0; rank < local->size && !first->sequence; rank++) {
        const struct sbn_header *request = &local->ranks[rank].request;
        int channel = payloads_find_non_finite(local, rank);
        if (channel < 0)
            continue;
        first->rank = rank;
        first->channel = channel;
        first->request = *request;
        sbn_store_release(&first->sequence, local->sequence);
        return true;
    }
    return false;
}

static void fade(struct worker_stats *stats, uint64_t now)
{
    uint64_t halvings = MIN((now >> FADE_BIT) - stats->faded_in, 63);
    if (halvings == 0)
        return;
    stats->faded_in = now >> FADE_BIT;
    sbn_store_release(&stats->costliest.weight, stats->costliest.weight >> halvings);
    for (int set = 0; set < LAYER_SETS; set++)
        for (int place = 0; place < LAYERS_PER_SET; place++)
            stats->layers[set][place].weight >>= halvings;
}

/* In a full set, a newcomer takes the lightest layer's place. */
static uint64_t *weight_of(struct worker_stats *stats, const struct sbn_header *request)
{
    uint64_t key = layer_hash_of(request);
    struct layer_weight *set = stats->layers[key % LAYER_SETS], *lightest = set;
    for (struct layer_weight *layer = set; layer < set + LAYERS_PER_SET; layer++) {
        if (layer->key == key)
            return &layer->weight;
        lightest = layer->weight < lightest->weight ? layer : lightest;
    }
    *lightest = (struct layer_weight){key, 0};
    return &lightest->weight;
}

static void blame_layer(struct worker_stats *stats, const struct sbn_header *request,
                        uint64_t latency, uint64_t now)
{
    fade(stats, now);
    uint64_t weight = *weight_of(stats, request) += latency;
    if (weight <= stats->costliest.weight)
        return;
    memcpy(&stats->costliest.request, request, sbn_header_size(request));
    sbn_store_release(&stats->costliest.weight, weight);
}

void stats_count_times(const struct local_ranks *local, uint64_t now)
{
    struct worker_stats *stats = &local->control->worker.stats;
    struct counts *counts = &stats->counts;
    const struct rank_progress *first = local->ranks;
    for (int rank = 1; rank < local->size; rank++)
        first = local->ranks[rank].posted_at < first->posted_at ? &local->ranks[rank] : first;
    for (int rank = 0; rank < local->size; rank++) {
        count(&counts->waited_ns[rank], now - local->ranks[rank].posted_at);
        count(&counts->awaited_ns[rank], local->ranks[rank].posted_at - first->posted_at);
    }
    uint64_t latency = now - first->posted_at;
    int bucket = 0;
    while (latency > latency_bounds[bucket])
        bucket++;
    count(&counts->latencies[bucket], 1);
    count(&counts->latency_ns, latency);
    if (latency >= COSTLY_FROM && first->request.operation != SBN_OP_SIT_OUT)
        blame_layer(stats, &first->request, latency, now);
}
