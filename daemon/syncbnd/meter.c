#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/worker.h"
#include "proto/atomic.h"

#include <sys/param.h>
#include <utlist.h>

/* So a small group's figures are of the last 5 to 10 s. */
enum { ROUNDS_PER_READING = 10 };

#define PACE_LASTS (20 * SBN_SECOND)

void meter_restart(struct meter *meter, uint64_t now)
{
    meter->seen = (struct counts){0};
    meter->older = meter->newer = (struct reading){.at = now, .exchanges = meter->exchanges};
    meter->paced_at = 0;
}

/* Returns by how much the worker's counter has grown. */
static uint64_t catch_up(uint64_t *seen, const uint64_t *counter)
{
    uint64_t growth = sbn_time_left(sbn_load(counter), *seen);
    *seen += growth;
    return growth;
}

static void add_counts(struct meter *meter, const struct counts *counts, int ranks,
                       struct counts *totals)
{
    struct counts *seen = &meter->seen;
    for (int bucket = 0; bucket < LATENCY_BUCKETS; bucket++) {
        uint64_t more = catch_up(&seen->latencies[bucket], &counts->latencies[bucket]);
        totals->latencies[bucket] += more;
        meter->exchanges += more;
    }
    totals->latency_ns += catch_up(&seen->latency_ns, &counts->latency_ns);
    totals->non_finite += catch_up(&seen->non_finite, &counts->non_finite);
    for (int i = 0; i < ranks; i++) {
        totals->ranks[i].waited_ns +=
            catch_up(&seen->ranks[i].waited_ns, &counts->ranks[i].waited_ns);
        totals->ranks[i].awaited_ns +=
            catch_up(&seen->ranks[i].awaited_ns, &counts->ranks[i].awaited_ns);
    }
}

static bool take_non_finite(struct group *group, const struct non_finite *shared, int direction)
{
    if (!sbn_load(&shared->sequence))
        return false;
    struct non_finite copy = *shared;
    const struct member *member = group->members;
    for (uint32_t i = 0; member && i < copy.rank; i++)
        member = member->next;
    if (!member)
        return false;
    copy.rank = member->rank;
    return keep_first_non_finite(&group->meter.non_finite[direction], &copy);
}

static void send_tally(const struct group *group, struct tally *tally)
{
    memcpy(tally->non_finite, group->meter.non_finite, sizeof tally->non_finite);
    struct dispatch dispatch = group_dispatch(group, DISPATCH_TALLY);
    dispatch.tally = tally;
    peer_send(group->coordinator, &dispatch);
}

void meter_read(struct group *group)
{
    if (!group->shift.worker || sbn_id_is_probe(group->id))
        return;
    const struct figures *figures = &worker_board(group->shift.worker)->worker.figures;
    struct totals *totals = &group->server->totals;
    totals->most_ranks = MAX(totals->most_ranks, group->shift.ranks);
    add_counts(&group->meter, &figures->counts, group->shift.ranks, &totals->counts);
    bool has_news = false;
    for (int direction = 0; direction < DIRECTIONS; direction++)
        has_news |= take_non_finite(group, &figures->non_finite[direction], direction);
    if (has_news)
        send_tally(group, &(struct tally){0});
}

void meter_answer(struct group *group, uint64_t round, uint64_t now)
{
    struct meter *meter = &group->meter;
    meter_read(group);
    struct tally tally = {.round = round, .count = group->shift.ranks};
    struct reading reading = {.at = now, .exchanges = meter->exchanges};
    double span = (double)MAX(now - meter->older.at, 1);
    for (uint32_t i = 0; i < tally.count; i++) {
        reading.waited_ns[i] = meter->seen.ranks[i].waited_ns;
        /* A wait counts when it ends, and may have begun long before. */
        double share = (double)(reading.waited_ns[i] - meter->older.waited_ns[i]) / span;
        tally.shares[i] = meter->shares[i] = (uint16_t)(MIN(share, 1) * WHOLE_SHARE);
    }
    tally.costly = worker_board(group->shift.worker)->worker.figures.costliest;
    send_tally(group, &tally);
    if (round % ROUNDS_PER_READING == 0) {
        meter->older = meter->newer;
        meter->newer = reading;
    }
}

void meter_take_pace(struct group *group, const struct pace *pace, uint64_t now)
{
    if ((int)pace->last >= group->size || (pace->count && (int)pace->count != group->size))
        return;
    group->meter.pace = *pace;
    group->meter.paced_at = now;
    for (int direction = 0; direction < DIRECTIONS; direction++)
        if ((int)pace->non_finite[direction].rank < group->size)
            keep_first_non_finite(&group->meter.non_finite[direction],
                                  &pace->non_finite[direction]);
}

double meter_rate(const struct meter *meter, uint64_t now)
{
    return (double)(meter->exchanges - meter->older.exchanges) /
           sbn_seconds(MAX(now - meter->older.at, 1));
}

const struct pace *meter_pace(const struct group *group, uint64_t now)
{
    const struct meter *meter = &group->meter;
    bool is_fresh = meter->paced_at && now < meter->paced_at + PACE_LASTS;
    return is_fresh && group->state == GROUP_RUNNING ? &meter->pace : NULL;
}
