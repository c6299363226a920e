#include "daemon/coordinator/assembly.h"

#include <sys/param.h>
#include <utlist.h>

/* How long a run's end is kept for ranks that were away. */
#define ENDED_LINGERS (60 * SBN_SECOND)

/* Thinking walks all ranks, so a large group gathers its news for this long for each. */
#define THINKING_PAUSE_PER_RANK 1000
enum { RANKS_WITHOUT_PAUSE = 1024 };

static struct assembly *find(const struct coordinator *coordinator, const struct dispatch *dispatch)
{
    struct assembly *assembly;
    DL_FOREACH (coordinator->assemblies, assembly)
        if (memcmp(assembly->roster, dispatch->roster, SBN_ROSTER_SIZE) == 0 &&
            assembly->state != ENDED && sbn_id_equal(assembly->id, dispatch->id))
            break;
    return has_roster(dispatch->roster) ? assembly : NULL;
}

static bool is_of_this_epoch(const struct assembly *assembly, const struct peer *from,
                             const struct dispatch *dispatch)
{
    return assembly->state != GATHERING && dispatch->epoch == assembly->epoch &&
           dispatch->node < assembly->directory.nodes &&
           site_peer(assembly, dispatch->node) == from;
}

static void take_trouble(struct assembly *assembly, const struct peer *from,
                         const struct dispatch *dispatch, uint64_t now)
{
    const struct sbn_error *why = dispatch->trouble.why;
    bool current = is_of_this_epoch(assembly, from, dispatch);
    if (dispatch->trouble.kind == TROUBLE_FATAL) {
        assembly_end(assembly, END_BROKEN, why, now);
    } else if (dispatch->trouble.kind == TROUBLE_CRASH) {
        /* Its neighbours may have complained first. */
        assembly->fruitless = 0;
        assembly->setback_is_notice = false;
        if (current)
            assembly_set_back(assembly, why, now);
    } else if (current) {
        planning_retry(assembly, why, now);
    }
}

static void take_directory(struct assembly *assembly, struct span encoded, uint64_t now)
{
    struct directory directory;
    if (assembly->directory.nodes || !directory_decode(&directory, encoded, assembly->size))
        return;
    if (!assembly_adopt(assembly, &directory))
        assembly_end_for_memory(assembly, now);
    assembly->due_at = 0;
}

void coordinator_receive(struct coordinator *coordinator, struct peer *from,
                         const struct dispatch *dispatch, uint64_t now)
{
    if (dispatch->type == DISPATCH_SEAT) {
        seating_receive(coordinator, from, dispatch, now);
        return;
    }
    struct assembly *assembly = find(coordinator, dispatch);
    if (!assembly)
        return;
    if (dispatch->type == DISPATCH_TROUBLE)
        take_trouble(assembly, from, dispatch, now);
    else if (dispatch->type == DISPATCH_DIRECTORY)
        take_directory(assembly, dispatch->directory, now);
    else if (dispatch->type == DISPATCH_REACHED && is_of_this_epoch(assembly, from, dispatch))
        planning_receive(assembly, dispatch, now);
    else if (dispatch->type == DISPATCH_REPORT && is_of_this_epoch(assembly, from, dispatch))
        inquiry_receive(assembly, dispatch, now);
    else if (dispatch->type == DISPATCH_TALLY && is_of_this_epoch(assembly, from, dispatch))
        pacing_receive(assembly, dispatch);
}

void coordinator_peer_changed(struct coordinator *coordinator, struct peer *peer, uint64_t now)
{
    struct assembly *assembly;
    DL_FOREACH (coordinator->assemblies, assembly) {
        if (!peer->dialled && !peer->up)
            seating_lose_peer(assembly, peer, now);
        assembly->due_at = 0;
    }
}

static uint64_t earlier(uint64_t a, uint64_t b)
{
    return MIN(a, b);
}

static uint64_t think(struct assembly *assembly, uint64_t now)
{
    if (assembly->departed == assembly->size && has_roster(assembly->roster))
        assembly_end(assembly, END_OVER, &(struct sbn_error){.status = SBN_OK}, now);
    /* Set-up needs every segment. */
    if (assembly->state == SETTING_UP && assembly->departed)
        assembly_set_back(assembly, &assembly->setback, now);

    uint64_t due_at = SBN_NEVER;
    if (assembly->state == GATHERING)
        due_at = gathering_think(assembly, now);
    else if (assembly->state == SETTING_UP)
        due_at = planning_think(assembly, now);
    if (assembly->state == GATHERING || assembly->state == SETTING_UP)
        due_at = earlier(due_at, gathering_check_join_times(assembly, now));
    if (assembly->state == ENDED)
        return now;

    struct view view;
    due_at = earlier(due_at, view_begin(assembly, &view, now));
    if (assembly->state == RUNNING)
        due_at = earlier(due_at, inquiry_think(assembly, &view, now));
    if (assembly->state == RUNNING)
        due_at = earlier(due_at, pacing_think(assembly, now));
    return assembly->state == ENDED ? now : earlier(due_at, view_publish(assembly, &view, now));
}

/* One that nobody offers a seat in can be made again from the next offer. */
static uint64_t forget_at(const struct assembly *assembly)
{
    if (assembly->state != ENDED)
        return assembly->offered == 0 ? 0 : SBN_NEVER;
    bool all_told = assembly->offered == assembly->size || assembly->end_kind == END_OVER;
    return all_told || !has_roster(assembly->roster) ? 0 : assembly->since + ENDED_LINGERS;
}

uint64_t coordinator_think(struct coordinator *coordinator, uint64_t now)
{
    struct assembly *assembly, *next;
    DL_FOREACH_SAFE (coordinator->assemblies, assembly, next) {
        if (assembly->size > RANKS_WITHOUT_PAUSE)
            assembly->due_at = MAX(assembly->due_at,
                                   assembly->thought_at + assembly->size * THINKING_PAUSE_PER_RANK);
        if (now >= assembly->due_at && forget_at(assembly) == SBN_NEVER) {
            assembly->due_at = think(assembly, now);
            assembly->thought_at = now;
        }
        if (assembly->state == ENDED) {
            assembly_release_probes(assembly);
            assembly->due_at = forget_at(assembly);
        }
        if (now >= forget_at(assembly))
            assembly_free(assembly);
    }
    /* Apart, since thinking about one may make another due. */
    uint64_t due_at = SBN_NEVER;
    DL_FOREACH (coordinator->assemblies, assembly)
        due_at = MIN(due_at, assembly->due_at);
    return due_at;
}

bool coordinator_is_needed(const struct coordinator *coordinator, uint64_t now)
{
    const struct assembly *assembly;
    DL_FOREACH (coordinator->assemblies, assembly)
        if (assembly->state != ENDED || now < assembly->since + 3 * SBN_SECOND)
            return true;
    return false;
}

void coordinator_clear(struct coordinator *coordinator)
{
    struct assembly *assembly, *next;
    DL_FOREACH_SAFE (coordinator->assemblies, assembly, next)
        assembly_free(assembly);
}
