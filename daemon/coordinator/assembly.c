#include "daemon/coordinator/assembly.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <utlist.h>

#define PAUSE_PER_ATTEMPT (20 * SBN_MILLISECOND)
#define LONGEST_PAUSE (300 * SBN_MILLISECOND)

struct assembly *assembly_create(struct coordinator *coordinator, const struct dispatch *seat,
                                 uint64_t now)
{
    struct assembly *assembly = calloc(1, sizeof *assembly);
    struct seat *seats = calloc(seat->seat.size, sizeof *seats);
    if (!assembly || !seats) {
        free(assembly);
        free(seats);
        return NULL;
    }
    assembly->coordinator = coordinator;
    snprintf(assembly->id, sizeof assembly->id, "%s", seat->id);
    sbn_id_name(seat->id, assembly->name);
    memcpy(assembly->roster, seat->roster, sizeof assembly->roster);
    assembly->size = (int)seat->seat.size;
    assembly->seats = seats;
    assembly->since = now;
    DL_APPEND(coordinator->assemblies, assembly);
    return assembly;
}

void assembly_release_probes(struct assembly *assembly)
{
    for (uint32_t node = 0; node < assembly->directory.nodes; node++) {
        struct site *site = &assembly->sites[node];
        if (site->probe)
            peer_release(site->probe);
        site->probe = NULL;
        site->back_since = 0;
    }
}

static void drop_sites(struct assembly *assembly)
{
    assembly_release_probes(assembly);
    directory_free(&assembly->directory);
    free(assembly->sites);
    free(assembly->ranks_by_node);
    free(assembly->round.ranks);
    free(assembly->round.who);
    assembly->sites = NULL;
    assembly->ranks_by_node = NULL;
    assembly->round = (struct round){0};
}

void assembly_free(struct assembly *assembly)
{
    DL_DELETE(assembly->coordinator->assemblies, assembly);
    drop_sites(assembly);
    free(assembly->seats);
    free(assembly);
}

bool assembly_adopt(struct assembly *assembly, struct directory *directory)
{
    drop_sites(assembly);
    struct site *sites = assembly->sites = calloc(directory->nodes, sizeof *sites);
    assembly->ranks_by_node = calloc(assembly->size, sizeof *assembly->ranks_by_node);
    assembly->round = (struct round){.size = assembly->size,
                                     .who = calloc(assembly->size, sizeof(struct entrant)),
                                     .ranks = calloc(assembly->size, sizeof(struct attendance))};
    if (!sites || !assembly->ranks_by_node || !assembly->round.who || !assembly->round.ranks) {
        directory_free(directory);
        return false;
    }
    assembly->directory = *directory;
    for (int rank = 0; rank < assembly->size; rank++)
        sites[directory->node_of_rank[rank]].count++;
    for (int node = 0, first = 0; node < (int)directory->nodes; node++) {
        sites[node].first = first;
        first += sites[node].count;
        sites[node].count = 0;
    }
    for (int rank = 0; rank < assembly->size; rank++) {
        struct site *site = &sites[directory->node_of_rank[rank]];
        assembly->ranks_by_node[site->first + site->count++] = (uint16_t)rank;
    }
    return true;
}

struct peer *site_peer(const struct assembly *assembly, uint32_t node)
{
    return assembly->seats[assembly->ranks_by_node[assembly->sites[node].first]].peer;
}

struct dispatch assembly_dispatch(const struct assembly *assembly, enum dispatch_type type)
{
    struct dispatch dispatch = {.type = type, .id = assembly->id, .epoch = assembly->epoch};
    memcpy(dispatch.roster, assembly->roster, sizeof dispatch.roster);
    return dispatch;
}

void assembly_broadcast(struct assembly *assembly, const struct dispatch *dispatch)
{
    uint64_t visit = ++assembly->coordinator->visit;
    for (int rank = 0; rank < assembly->size; rank++) {
        struct peer *peer = assembly->seats[rank].peer;
        if (peer && peer->visit != visit) {
            peer->visit = visit;
            peer_send(peer, dispatch);
        }
    }
}

const char *assembly_host_of(const struct assembly *assembly, int rank)
{
    const struct directory *directory = &assembly->directory;
    if (assembly->seats[rank].peer)
        return assembly->seats[rank].peer->host;
    return directory->nodes ? directory->names[directory->node_of_rank[rank]].host
                            : "an unknown node";
}

void assembly_append_rank(const struct assembly *assembly, int rank, struct sbn_error *sentence)
{
    append_process(sentence, rank, assembly->seats[rank].pid, assembly_host_of(assembly, rank));
}

void assembly_set_back(struct assembly *assembly, const struct sbn_error *why, uint64_t now)
{
    assembly->due_at = 0;
    if (assembly->state != SETTING_UP && assembly->state != RUNNING)
        return;
    assembly->state = GATHERING;
    assembly->since = now;
    assembly->setback = *why;
    assembly->setback_is_notice = false;
    assembly->plan_at = now + MIN(assembly->attempts * PAUSE_PER_ATTEMPT, LONGEST_PAUSE);
    assembly->attempts += assembly->attempts < 1000;
}

void refuse_seat(struct peer *node, const char *id, const uint8_t *nonce,
                 const struct sbn_error *why)
{
    struct dispatch refusal = {.type = DISPATCH_REFUSE, .id = id, .refuse.why = why};
    memcpy(refusal.refuse.nonce, nonce, SBN_NONCE_SIZE);
    peer_send(node, &refusal);
}

static struct dispatch describe_end(const struct assembly *assembly)
{
    struct dispatch end = assembly_dispatch(assembly, DISPATCH_END);
    end.end.kind = (uint8_t)assembly->end_kind;
    end.end.why = &assembly->ending;
    return end;
}

void assembly_turn_away(const struct assembly *assembly, struct peer *node, const uint8_t *nonce,
                        bool enrolled)
{
    struct dispatch end = describe_end(assembly);
    if (enrolled)
        peer_send(node, &end);
    else
        refuse_seat(node, assembly->id, nonce, &assembly->ending);
}

void assembly_end(struct assembly *assembly, enum end_kind kind, const struct sbn_error *why,
                  uint64_t now)
{
    if (assembly->state == ENDED)
        return;
    assembly->state = ENDED;
    assembly->since = now;
    assembly->due_at = 0;
    assembly->end_kind = kind;
    assembly->ending = *why;
    struct dispatch end = describe_end(assembly);
    if (has_roster(assembly->roster))
        assembly_broadcast(assembly, &end);
    for (int rank = 0; rank < assembly->size; rank++) {
        struct seat *seat = &assembly->seats[rank];
        if (seat->peer && !seat->enrolled && seat->departure == PRESENT)
            assembly_turn_away(assembly, seat->peer, seat->nonce, false);
        seat->peer = NULL;
    }
}

void assembly_end_for_memory(struct assembly *assembly, uint64_t now)
{
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_SYSTEM, "the coordinator is out of memory for a group of %d ranks",
                  assembly->size);
    assembly_end(assembly, END_BROKEN, &why, now);
}
