/* Finds the run that a rank belongs to. A segment's nonce is the rank's identity. */
#include "daemon/coordinator/assembly.h"

#include <sys/param.h>
#include <utlist.h>

static bool holds(const struct assembly *assembly, const struct seat_news *news)
{
    return assembly->size == (int)news->size && assembly->seats[news->rank].known &&
           memcmp(assembly->seats[news->rank].nonce, news->nonce, SBN_NONCE_SIZE) == 0;
}

static struct assembly *find(const struct coordinator *coordinator, const struct dispatch *dispatch)
{
    struct assembly *assembly, *by_roster = NULL;
    DL_FOREACH (coordinator->assemblies, assembly) {
        if (!sbn_id_equal(assembly->id, dispatch->id))
            continue;
        bool is_fresh = !has_roster(assembly->roster);
        bool same_roster = memcmp(assembly->roster, dispatch->roster, SBN_ROSTER_SIZE) == 0;
        /* A rank may be planned without having heard of it, but never the other way round. */
        if (!is_fresh && holds(assembly, &dispatch->seat))
            return assembly;
        if (same_roster && !(is_fresh && assembly->state == ENDED))
            by_roster = assembly;
    }
    return by_roster;
}

static sbn_status check_fit(const struct assembly *assembly, const struct peer *from,
                            const struct seat_news *news, struct sbn_error *error)
{
    /* A run that has lost a rank no longer speaks for its id, but its ranks still hold theirs. */
    bool whole = !has_roster(assembly->roster) ||
                 (assembly->offered == assembly->size && assembly->departed == 0);
    const struct seat *seat =
        (int)news->rank < assembly->size ? &assembly->seats[news->rank] : NULL;
    bool taken = seat && seat->peer && seat->departure == PRESENT && !holds(assembly, news);
    if (assembly->state == ENDED || !(taken || (whole && (int)news->size != assembly->size)))
        return SBN_OK;
    *error = (struct sbn_error){.status = SBN_ERR_REFUSED};
    append_process(error, (int)news->rank, (int)news->pid, from->host);
    if ((int)news->size != assembly->size)
        sbn_error_append(error, " says that group %s has size %u, but the ranks before it said %d",
                         assembly->name, news->size, assembly->size);
    else if (taken)
        sbn_error_append(error, " cannot join group %s: that rank is already taken by pid %d on %s",
                         assembly->name, seat->pid, seat->peer->host);
    return SBN_ERR_REFUSED;
}

static sbn_status check_newcomer(struct coordinator *coordinator, const struct peer *from,
                                 const struct dispatch *dispatch, struct sbn_error *error)
{
    struct assembly *namesake;
    DL_FOREACH (coordinator->assemblies, namesake) {
        if (!sbn_id_equal(namesake->id, dispatch->id))
            continue;
        /* One that is forming again may be waiting for just this rank. */
        namesake->due_at = 0;
        if (check_fit(namesake, from, &dispatch->seat, error)) {
            namesake->last_refusal = *error;
            return SBN_ERR_REFUSED;
        }
    }
    return SBN_OK;
}

void seating_lose_peer(struct assembly *assembly, const struct peer *peer, uint64_t now)
{
    bool lost_any = false;
    for (int rank = 0; rank < assembly->size; rank++) {
        struct seat *seat = &assembly->seats[rank];
        if (seat->peer != peer)
            continue;
        lost_any = true;
        assembly->offered--;
        seat->peer = NULL;
        seat->was_silent = peer->silent_since != 0;
        seat->known = has_roster(assembly->roster);
    }
    if (!lost_any)
        return;
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_NETWORK, "the daemon on %s was lost", peer->host);
    assembly_set_back(assembly, &why, now);
    assembly->fruitless = 0;
}

static void take_seat(struct assembly *assembly, struct peer *from, const struct dispatch *dispatch,
                      uint64_t now)
{
    const struct seat_news *news = &dispatch->seat;
    struct seat *seat = &assembly->seats[news->rank];
    if (seat->peer && seat->peer != from) {
        /* The node has dialled again before its old connection was seen to end. */
        if (seat->peer->serial > from->serial)
            return;
        seating_lose_peer(assembly, seat->peer, now);
    }
    assembly->offered += !seat->peer;
    assembly->departed += seat->departure == PRESENT && news->departure != PRESENT;
    *seat = (struct seat){
        .peer = from,
        .known = true,
        .enrolled = has_roster(dispatch->roster) || (seat->peer && seat->enrolled),
        .departure = seat->departure == PRESENT ? news->departure : seat->departure,
        .pid = (int)news->pid,
        .timeout_ns = news->timeout_ns,
        .join_by = news->time_left_ns == SBN_NEVER ? SBN_NEVER : now + news->time_left_ns};
    memcpy(seat->nonce, news->nonce, SBN_NONCE_SIZE);
    assembly->has_run |= news->time_left_ns == SBN_NEVER;
    assembly->epoch =
        assembly->state == GATHERING ? MAX(assembly->epoch, dispatch->epoch) : assembly->epoch;
    assembly->must_show |= news->departure == PRESENT;
    assembly->due_at = 0;
}

static sbn_status place(struct coordinator *coordinator, struct peer *from,
                        const struct dispatch *dispatch, uint64_t now, struct sbn_error *error)
{
    const struct seat_news *news = &dispatch->seat;
    struct assembly *assembly = find(coordinator, dispatch);
    bool known = assembly && holds(assembly, news), enrolled = has_roster(dispatch->roster);
    if (news->departure != PRESENT && (enrolled ? !assembly : !known))
        return SBN_OK;
    if (!known && !enrolled && check_newcomer(coordinator, from, dispatch, error))
        return error->status;
    if (!assembly)
        assembly = assembly_create(coordinator, dispatch, now);
    if (!assembly)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the coordinator is out of memory for a group");
    if (!known && (assembly->size != (int)news->size || assembly->seats[news->rank].known))
        return sbn_fail(error, SBN_ERR_PROTOCOL,
                        "the segment of rank %u is not the one that it joined with", news->rank);
    if (assembly->state != ENDED)
        take_seat(assembly, from, dispatch, now);
    else if (news->departure == PRESENT)
        assembly_turn_away(assembly, from, news->nonce, enrolled);
    return SBN_OK;
}

void seating_receive(struct coordinator *coordinator, struct peer *from,
                     const struct dispatch *dispatch, uint64_t now)
{
    struct sbn_error refusal;
    if (place(coordinator, from, dispatch, now, &refusal))
        refuse_seat(from, dispatch->id, dispatch->seat.nonce, &refusal);
}
