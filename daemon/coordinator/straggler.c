#include "daemon/coordinator/straggler.h"

/* A rank that costs less than half a percent of the time is no straggler. */
enum { LEAST_COST = WHOLE_SHARE / 200 };

static int ascending(const void *a, const void *b)
{
    return *(const uint16_t *)a - *(const uint16_t *)b;
}

static void compare_ranks(const struct global_group *group, struct stragglers *found)
{
    static uint16_t sorted[SBN_MAX_RANKS];
    const uint16_t *shares = group->straggler.shares;
    qsort(memcpy(sorted, shares, group->size * sizeof *shares), group->size, sizeof *shares,
          ascending);
    found->count = group->size <= MOST_SHARES ? group->size : 0;
    memcpy(found->shares, shares, found->count * sizeof *shares);
    for (found->last = 0; shares[found->last] != sorted[0];)
        found->last++;
    found->last_pid = group->registry.ranks[found->last].pid;
    found->typical = sorted[group->size / 2];
    found->cost = found->typical - sorted[0] >= LEAST_COST ? found->typical - sorted[0] : 0;
    found->costly = group->straggler.costly.request;
    found->late = (struct rank_set){{0}};
    for (int rank = 0; rank < group->size && found->cost; rank++)
        if (shares[rank] + found->cost / 2 <= found->typical)
            rank_set_add(&found->late, rank);
}

void straggler_receive(struct global_group *group, const struct cluster_message *message)
{
    const struct node_stats *stats = message->stats;
    const int count = group->nodes.placed[message->node].count;
    struct straggler_search *search = &group->straggler;
    bool has_news = keep_first_non_finite(search->found.non_finite, stats->non_finite, group->size);
    if (stats->sample == search->sample && group->nodes.samples[message->node] != stats->sample &&
        (int)stats->count == count) {
        group->nodes.samples[message->node] = stats->sample;
        for (int i = 0; i < count; i++)
            search->shares[rank_on_node(group, message->node, i)] = stats->shares[i];
        if (stats->costly.weight > search->costly.weight)
            search->costly = stats->costly;
        if (++search->answers == group->placement.topology.nodes) {
            compare_ranks(group, &search->found);
            has_news = true;
        }
    }
    struct cluster_message result = message_about(group, CLUSTER_STRAGGLERS);
    result.stragglers = &search->found;
    if (has_news)
        broadcast(group, &result);
}

uint64_t straggler_tick(struct global_group *group, uint64_t now)
{
    struct straggler_search *search = &group->straggler;
    /* Each sample costs three messages a node. */
    uint64_t interval = SBN_SECOND / 2 + group->size * (SBN_MILLISECOND / 2);
    uint64_t due = MAX(search->asked_at, group->lifecycle.since) + interval;
    if (now < due)
        return due;
    search->asked_at = now;
    search->answers = 0;
    search->costly = (struct costly_layer){0};
    struct cluster_message question = message_about(group, CLUSTER_GET_STATS);
    question.sample = ++search->sample;
    broadcast(group, &question);
    return now + interval;
}
