/* Finds who holds a running group up. An exchange ends at the same moment everywhere, so the rank
 * that waits least is the one that comes last, and no clocks have to be compared. All nodes are
 * asked at once, so that their tallies cover the same exchanges. */
#include "daemon/coordinator/assembly.h"

#include <stdlib.h>

/* Each round costs three dispatches a node. */
#define ROUND_INTERVAL(ranks) (SBN_SECOND / 2 + (ranks) * (SBN_MILLISECOND / 2))

/* Less than half a percent of the time is nobody's fault. */
enum { LEAST_COST = WHOLE_SHARE / 200 };

static int ascending(const void *a, const void *b)
{
    return *(const uint16_t *)a - *(const uint16_t *)b;
}

static void compare_ranks(const struct assembly *assembly, struct pace *pace)
{
    static uint16_t sorted[SBN_MAX_RANKS];
    const struct seat *seats = assembly->seats;
    pace->last = 0;
    pace->count = assembly->size <= MOST_SHARES ? assembly->size : 0;
    for (int rank = 0; rank < assembly->size; rank++) {
        sorted[rank] = seats[rank].share;
        pace->last = seats[rank].share < seats[pace->last].share ? (uint32_t)rank : pace->last;
        if (pace->count)
            pace->shares[rank] = seats[rank].share;
    }
    qsort(sorted, assembly->size, sizeof *sorted, ascending);
    pace->typical = sorted[assembly->size / 2];
    pace->cost = pace->typical - sorted[0] >= LEAST_COST ? pace->typical - sorted[0] : 0;
    pace->last_pid = seats[pace->last].pid;
    pace->late = (struct rank_set){{0}};
    for (int rank = 0; rank < assembly->size && pace->cost; rank++)
        if (seats[rank].share + pace->cost / 2 <= pace->typical)
            rank_set_add(&pace->late, rank);
}

void pacing_receive(struct assembly *assembly, const struct dispatch *dispatch)
{
    const struct tally *tally = dispatch->tally;
    struct site *site = &assembly->sites[dispatch->node];
    struct pacing *pacing = &assembly->pacing;
    bool has_news = false;
    for (int direction = 0; direction < DIRECTIONS; direction++)
        if ((int)tally->non_finite[direction].rank < assembly->size)
            has_news |= keep_first_non_finite(&pacing->pace.non_finite[direction],
                                              &tally->non_finite[direction]);

    if (tally->round == pacing->round && site->tallied != tally->round &&
        (int)tally->count == site->count) {
        site->tallied = tally->round;
        for (int i = 0; i < site->count; i++)
            assembly->seats[assembly->ranks_by_node[site->first + i]].share = tally->shares[i];
        if (tally->costly.weight > pacing->costly.weight)
            pacing->costly = tally->costly;
        if (++pacing->answers == assembly->directory.nodes) {
            compare_ranks(assembly, &pacing->pace);
            pacing->pace.costly = pacing->costly.request;
            has_news = true;
        }
    }
    if (!has_news)
        return;
    struct dispatch news = assembly_dispatch(assembly, DISPATCH_PACE);
    news.pace = &pacing->pace;
    assembly_broadcast(assembly, &news);
}

uint64_t pacing_think(struct assembly *assembly, uint64_t now)
{
    struct pacing *pacing = &assembly->pacing;
    uint64_t last = pacing->asked_at > assembly->since ? pacing->asked_at : assembly->since;
    if (now < last + ROUND_INTERVAL(assembly->size))
        return last + ROUND_INTERVAL(assembly->size);
    pacing->asked_at = now;
    pacing->answers = 0;
    pacing->costly = (struct costly_layer){0};
    struct dispatch question = assembly_dispatch(assembly, DISPATCH_WHICH_TALLY);
    question.round = ++pacing->round;
    assembly_broadcast(assembly, &question);
    return now + ROUND_INTERVAL(assembly->size);
}
