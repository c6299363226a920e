/* Decides when an assembly is whole, and when it never will be. */
#include "daemon/coordinator/assembly.h"

#include <sodium.h>
#include <sys/param.h>
#include <utlist.h>

/* From when a node's daemon is back. */
#define ABSENCE_PATIENCE (10 * SBN_SECOND)
#define ABSENCE_CHECK (1 * SBN_SECOND)

void gathering_append_absent(const struct assembly *assembly, struct sbn_error *sentence)
{
    struct rank_set absent = {{0}};
    for (int rank = 0; rank < assembly->size; rank++)
        if (!assembly->seats[rank].peer)
            rank_set_add(&absent, rank);
    append_ranks(sentence, &absent);
    sbn_error_append(sentence, " of %d did not join", assembly->size);
}

static void time_out(struct assembly *assembly, const struct seat *seat, uint64_t now)
{
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_TIMEOUT, "timed out: ");
    if (assembly->offered < assembly->size)
        gathering_append_absent(assembly, &why);
    else
        sbn_error_append(&why, "the group's workers did not start");
    sbn_error_append(&why, " within %g s", sbn_seconds(seat->timeout_ns));
    if (assembly->shown.notice.status)
        sbn_error_append(&why, "; %s", assembly->shown.notice.text);
    if (assembly->last_refusal.status)
        sbn_error_append(&why, "; one was refused: %s", assembly->last_refusal.text);
    else if (assembly->offered < assembly->size && !*sbn_id_coordinator(assembly->id))
        sbn_error_append(&why, "; the id names no coordinator, so only ranks on %s can join",
                         seat->peer->host);
    assembly_end(assembly, END_BROKEN, &why, now);
}

uint64_t gathering_check_join_times(struct assembly *assembly, uint64_t now)
{
    const struct seat *first = NULL;
    for (const struct seat *seat = assembly->seats; seat < assembly->seats + assembly->size; seat++)
        if (seat->peer && (!first || seat->join_by < first->join_by))
            first = seat;
    if (first && now >= first->join_by)
        time_out(assembly, first, now);
    return first ? first->join_by : SBN_NEVER;
}

/* A rank that has gone took its segment along. One that died is the better explanation. */
static void end_for_departure(struct assembly *assembly, uint64_t now)
{
    int named = 0;
    for (int rank = 0; rank < assembly->size; rank++)
        if (assembly->seats[rank].departure > assembly->seats[named].departure)
            named = rank;
    bool left = assembly->seats[named].departure == LEFT;
    struct sbn_error why = {.status = SBN_ERR_PEER};
    assembly_append_rank(assembly, named, &why);
    sbn_error_append(&why, left ? " left" : " exited or was killed");
    if (!assembly->has_run)
        sbn_error_append(&why, " while the group was forming");
    else if (assembly->setback.status)
        sbn_error_append(&why, ", and the group cannot form again without it (%s)",
                         assembly->setback.text);
    else
        sbn_error_append(&why, ", and the group cannot form again without it");
    assembly_end(assembly, left && assembly->has_run ? END_SPENT : END_BROKEN, &why, now);
}

/* Where `assembly` lacks a rank, it takes the seat from `spare`. */
static void compute_roster(const struct assembly *assembly, const struct assembly *spare,
                           uint8_t roster[SBN_ROSTER_SIZE])
{
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, NULL, 0, SBN_ROSTER_SIZE);
    for (int rank = 0; rank < assembly->size; rank++) {
        const struct assembly *owner = assembly->seats[rank].peer ? assembly : spare;
        crypto_generichash_update(&hash, owner->seats[rank].nonce, SBN_NONCE_SIZE);
    }
    crypto_generichash_final(&hash, roster, SBN_ROSTER_SIZE);
}

static struct assembly *find_unenrolled(const struct assembly *assembly)
{
    struct assembly *fresh;
    DL_FOREACH (assembly->coordinator->assemblies, fresh)
        if (fresh->state == GATHERING && !has_roster(fresh->roster) &&
            fresh->size == assembly->size && sbn_id_equal(fresh->id, assembly->id))
            break;
    return fresh;
}

/* The last coordinator may have died when only some segments had the roster. The hash tells those
 * ranks from the ranks of a job that has been started anew, but only once all are there. Until
 * then, it returns the assembly that holds them. */
static const struct assembly *recruit_unenrolled(struct assembly *assembly)
{
    struct assembly *fresh = find_unenrolled(assembly);
    if (!fresh)
        return NULL;
    for (int rank = 0; rank < assembly->size; rank++)
        if (!assembly->seats[rank].peer && !fresh->seats[rank].peer)
            return fresh;
    uint8_t roster[SBN_ROSTER_SIZE];
    compute_roster(assembly, fresh, roster);
    if (fresh->departed || memcmp(roster, assembly->roster, sizeof roster) != 0)
        return NULL;
    for (int rank = 0; rank < assembly->size; rank++) {
        if (assembly->seats[rank].peer)
            continue;
        assembly->seats[rank] = fresh->seats[rank];
        fresh->seats[rank] = (struct seat){0};
        assembly->offered++;
        fresh->offered--;
    }
    fresh->due_at = 0;
    return NULL;
}

static void complete(struct assembly *assembly, uint64_t now)
{
    uint8_t roster[SBN_ROSTER_SIZE];
    compute_roster(assembly, assembly, roster);
    if (has_roster(assembly->roster) && memcmp(roster, assembly->roster, sizeof roster) != 0) {
        struct sbn_error why;
        sbn_error_set(&why, SBN_ERR_PROTOCOL,
                      "the ranks' segments are not the ones that the group formed with");
        assembly_end(assembly, END_BROKEN, &why, now);
        return;
    }
    memcpy(assembly->roster, roster, sizeof roster);
    planning_begin(assembly, now);
}

static uint64_t ask_for_directory(struct assembly *assembly, uint64_t now)
{
    if (!assembly->directory_asked_at || now >= assembly->directory_asked_at + SBN_SECOND) {
        struct dispatch question = assembly_dispatch(assembly, DISPATCH_WHICH_DIRECTORY);
        /* In turns, since a node may be silent or have a damaged copy. */
        int rank = (int)(now / SBN_SECOND % assembly->size);
        while (!assembly->seats[rank].peer)
            rank = (rank + 1) % assembly->size;
        peer_send(assembly->seats[rank].peer, &question);
        assembly->directory_asked_at = now;
    }
    return assembly->directory_asked_at + SBN_SECOND;
}

/* A daemon that has come back to no ranks knows of no group, so it is dialled to find out. */
static bool is_back(struct assembly *assembly, struct site *site, const struct peer *offering)
{
    const struct address *address = &assembly->directory.names[site - assembly->sites].address;
    if (!offering && !site->probe)
        site->probe =
            peer_dial(assembly->coordinator->network, address->port ? ADDRESS_TEXT(address) : "");
    const struct peer *peer = offering ? offering : site->probe;
    return peer && peer->up && !peer->silent_since;
}

static uint64_t watch_site(struct assembly *assembly, struct site *site,
                           const struct assembly *undecided, uint64_t now)
{
    const struct peer *offering = NULL;
    int missing = -1;
    for (int i = site->count - 1; i >= 0; i--) {
        int rank = assembly->ranks_by_node[site->first + i];
        if (assembly->seats[rank].peer)
            offering = assembly->seats[rank].peer;
        else if (!undecided || !undecided->seats[rank].peer)
            missing = rank;
    }
    if (missing < 0 || !is_back(assembly, site, offering)) {
        site->back_since = 0;
        return SBN_NEVER;
    }
    /* A coordinator that was itself held up has not been listening. */
    if (!site->back_since || now > assembly->thought_at + 2 * ABSENCE_CHECK)
        site->back_since = now;
    if (now >= site->back_since + ABSENCE_PATIENCE) {
        struct sbn_error why = {.status = SBN_ERR_PEER};
        assembly_append_rank(assembly, missing, &why);
        sbn_error_append(&why,
                         " has gone or is stopped: its daemon came back %g s ago, and it has not",
                         sbn_seconds(ABSENCE_PATIENCE));
        assembly_end(assembly, END_BROKEN, &why, now);
    }
    return MIN(site->back_since + ABSENCE_PATIENCE, now + ABSENCE_CHECK);
}

uint64_t gathering_think(struct assembly *assembly, uint64_t now)
{
    if (assembly->departed) {
        end_for_departure(assembly, now);
        return SBN_NEVER;
    }
    bool resumes = has_roster(assembly->roster);
    const struct assembly *undecided =
        resumes && assembly->offered < assembly->size ? recruit_unenrolled(assembly) : NULL;
    if (assembly->offered == assembly->size) {
        if (now < assembly->plan_at)
            return assembly->plan_at;
        complete(assembly, now);
        return now;
    }
    if (!resumes)
        return SBN_NEVER;
    if (!assembly->directory.nodes)
        return ask_for_directory(assembly, now);
    uint64_t due_at = SBN_NEVER;
    for (uint32_t node = 0; node < assembly->directory.nodes && assembly->state != ENDED; node++) {
        uint64_t site_due_at = watch_site(assembly, &assembly->sites[node], undecided, now);
        due_at = MIN(due_at, site_due_at);
    }
    /* Nothing says when those ranks go. */
    return undecided ? MIN(due_at, now + ABSENCE_CHECK) : due_at;
}
