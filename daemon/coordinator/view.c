/* Tells a group's nodes how it stands, so that each can log it, show it, and tell its ranks. */
#include "daemon/coordinator/assembly.h"

#include "daemon/common/log.h"

#include <sys/param.h>

/* Views go to every node and grow with the ranks, so a large group gets fewer. */
#define VIEW_INTERVAL(ranks) (10 * SBN_MILLISECOND + (ranks) * (SBN_MILLISECOND / 32))

/* Ranks come back to a new daemon one by one, and that is no trouble. */
#define RETURN_PATIENCE (200 * SBN_MILLISECOND)

enum { MOST_NAMED = 8 };

/* Appends "node-b (ranks 2-3), node-c (rank 4)". */
static void append_nodes(const struct assembly *assembly, const struct rank_set *ranks,
                         struct sbn_error *sentence)
{
    struct rank_set named = {{0}};
    for (int first = 0, nodes = 0; first < assembly->size; first++) {
        if (!rank_set_has(ranks, first) || rank_set_has(&named, first))
            continue;
        if (nodes == MOST_NAMED) {
            sbn_error_append(sentence, " and others");
            return;
        }
        const char *host = assembly_host_of(assembly, first);
        struct rank_set here = {{0}};
        for (int rank = first; rank < assembly->size; rank++) {
            if (rank_set_has(ranks, rank) && strcmp(assembly_host_of(assembly, rank), host) == 0) {
                rank_set_add(&here, rank);
                rank_set_add(&named, rank);
            }
        }
        sbn_error_append(sentence, "%s%s (", nodes++ ? ", " : "", host);
        append_ranks(sentence, &here);
        sbn_error_append(sentence, ")");
    }
}

static void write_notice(const struct assembly *assembly, struct view *view,
                         const struct rank_set *missing)
{
    struct sbn_error *notice = &view->notice;
    if (rank_set_count(&view->silent)) {
        sbn_error_set(notice, SBN_ERR_NETWORK, "silent: ");
        append_nodes(assembly, &view->silent, notice);
    }
    if (rank_set_count(missing)) {
        sbn_error_append(notice,
                         "%snot back since a daemon was lost: ", notice->status ? "; " : "");
        notice->status = SBN_ERR_NETWORK;
        append_nodes(assembly, missing, notice);
    }
    if (!notice->status && assembly->setback_is_notice)
        sbn_error_set(notice, SBN_ERR_NETWORK, "%s", assembly->setback.text);
}

static uint64_t show_forming(const struct assembly *assembly, struct view *view, uint64_t now)
{
    view->waits = true;
    view->waited_ns = now - assembly->since;
    if (has_roster(assembly->roster))
        return view->waited_ns < RETURN_PATIENCE ? assembly->since + RETURN_PATIENCE : SBN_NEVER;
    if (view->waited_ns < STALL_WARNING_AFTER)
        return assembly->since + STALL_WARNING_AFTER;
    view->stall.status = SBN_ERR_TIMEOUT;
    gathering_append_absent(assembly, &view->stall);
    sbn_error_append(&view->stall, " within %g s", sbn_seconds(STALL_WARNING_AFTER));
    if (!*sbn_id_coordinator(assembly->id))
        sbn_error_append(&view->stall, "; the id names no coordinator, so it is for one node");
    return SBN_NEVER;
}

uint64_t view_begin(struct assembly *assembly, struct view *view, uint64_t now)
{
    memset(view, 0, sizeof *view);
    view->settled = assembly->settled;
    if (assembly->last_refusal.status)
        view->last_refusal = assembly->last_refusal;
    struct rank_set missing = {{0}};
    uint64_t since = assembly->unwell_since ? assembly->unwell_since : now;
    bool are_overdue = assembly->unwell_since || now >= assembly->since + RETURN_PATIENCE;
    for (int rank = 0; rank < assembly->size; rank++) {
        const struct seat *seat = &assembly->seats[rank];
        uint64_t silent_since = seat->peer ? seat->peer->silent_since : 0;
        since = silent_since ? MIN(since, silent_since) : since;
        if (seat->departure != PRESENT)
            rank_set_add(seat->departure == LEFT ? &view->left : &view->died, rank);
        if (!seat->peer)
            rank_set_add(&view->awaited, rank);
        if (silent_since || (!seat->peer && seat->was_silent))
            rank_set_add(&view->silent, rank);
        else if (!seat->peer && has_roster(assembly->roster) && are_overdue)
            rank_set_add(&missing, rank);
    }
    write_notice(assembly, view, &missing);
    assembly->unwell_since = view->notice.status ? since : 0;
    view->unwell_ns = view->notice.status ? sbn_time_left(now, since) : 0;
    return assembly->offered < assembly->size ? show_forming(assembly, view, now) : SBN_NEVER;
}

static bool differs(const struct view *view, struct view *shown)
{
    shown->waited_ns = view->waited_ns;
    shown->unwell_ns = view->unwell_ns;
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c): zeroed */
    return memcmp(view, shown, sizeof *view) != 0;
}

static bool has_own_ranks(const struct assembly *assembly)
{
    for (int rank = 0; rank < assembly->size; rank++)
        if (assembly->seats[rank].peer && assembly->seats[rank].peer->is_self)
            return true;
    return false;
}

uint64_t view_publish(struct assembly *assembly, const struct view *view, uint64_t now)
{
    bool has_news = view->settled != assembly->shown.settled;
    if (!assembly->must_show && !differs(view, &assembly->shown))
        return SBN_NEVER;
    /* A rank that is leaving waits for `settled`. */
    uint64_t allowed_at = assembly->shown_at + VIEW_INTERVAL(assembly->size);
    if (now < allowed_at && !has_news)
        return allowed_at;
    /* Where the group has ranks, their daemon logs it. */
    if (view->notice.status && strcmp(view->notice.text, assembly->shown.notice.text) != 0 &&
        !has_own_ranks(assembly))
        log_warning("group %s is held up: %s", assembly->name, view->notice.text);
    memcpy(&assembly->shown, view, sizeof *view);
    assembly->shown_at = now;
    assembly->must_show = false;
    struct dispatch dispatch = assembly_dispatch(assembly, DISPATCH_VIEW);
    dispatch.view = view;
    assembly_broadcast(assembly, &dispatch);
    return SBN_NEVER;
}
