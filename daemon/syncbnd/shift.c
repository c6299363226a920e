/* Stands between one epoch's worker and the coordinator, and sees that the worker lives. */
#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/worker.h"
#include "proto/atomic.h"

#include <sys/eventfd.h>
#include <sys/param.h>
#include <utlist.h>

#define PULSE (500 * SBN_MILLISECOND)

/* Starting a GPU or a fabric blocks. Pulses are counted, since the daemon may be held up too. */
enum { MOST_MISSED_PULSES = 6, MOST_MISSED_PULSES_IN_SET_UP = 120 };

/* A death counts against the group only if the worker was young and had served nothing. */
#define YOUNG (5 * SBN_SECOND)
enum { MOST_CRASHES = 10 };

static sbn_status choose_gpu(const struct group *group, struct assignment *assignment,
                             struct sbn_error *error)
{
    const struct member *member;
    DL_FOREACH (group->members, member) {
        if (member->gpu.known && !*member->gpu.problem) {
            memcpy(assignment->gpu, member->gpu.uuid, sizeof assignment->gpu);
            return SBN_OK;
        }
    }
    return sbn_fail(error, SBN_ERR_CUDA,
                    "the transport is NCCL, which needs a GPU, but no rank on %s has one (rank %d: "
                    "%s)",
                    group->server->host, group->members->rank, group->members->gpu.problem);
}

static sbn_status assign(const struct group *group, uint32_t node, struct assignment *assignment,
                         int *segments, struct sbn_error *error)
{
    const struct config *config = &group->server->config;
    *assignment = (struct assignment){.node = node,
                                      .nodes = group->directory.nodes,
                                      .shortest_timeout_ns = SBN_LONGEST_TIMEOUT,
                                      .cpus = config->worker_cpus,
                                      .transport = config->cluster.transport,
                                      .address = config->cluster.listen};
    if (address_is_wildcard(&assignment->address))
        assignment->address = group->directory.names[node].address;
    memcpy(assignment->name, group->name, sizeof group->name);
    memcpy(assignment->key_file, config->key_file, sizeof config->key_file);
    memcpy(assignment->nccl_library, config->nccl_library, sizeof config->nccl_library);
    memcpy(&assignment->tag, group->roster, sizeof assignment->tag);
    assignment->tag += group->epoch;
    const struct member *member;
    DL_FOREACH (group->members, member) {
        segments[assignment->ranks++] = member->segment;
        assignment->shortest_timeout_ns = MIN(assignment->shortest_timeout_ns, member->timeout_ns);
    }
    bool needs_gpu = assignment->nodes > 1 && assignment->transport == TRANSPORT_NCCL;
    return needs_gpu ? choose_gpu(group, assignment, error) : SBN_OK;
}

void shift_start(struct group *group, uint32_t node, uint64_t now)
{
    struct assignment assignment;
    int segments[SBN_MAX_NODE_RANKS];
    struct sbn_error error;
    group->shift = (struct shift){.node = node, .started_at = now, .pulse_at = now + PULSE};
    if (group->doorbell < 0)
        group->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (group->doorbell < 0)
        sbn_error_set(&error, SBN_ERR_SYSTEM, "the daemon cannot make a doorbell: %m");
    else if (!assign(group, node, &assignment, segments, &error))
        group->shift.worker = worker_start(group->server, &assignment, segments, group->doorbell,
                                           &group->due_at, &error);
    if (!group->shift.worker) {
        if (error.status != SBN_ERR_CUDA)
            group->server->totals.failed_start_at = now;
        group_give_up(group, &error);
        return;
    }
    group->shift.ranks = (int)assignment.ranks;
    meter_restart(&group->meter, now);
    group->state = GROUP_STARTING;
    shift_tell_departures(group);
}

uint64_t shift_exchanges(const struct group *group)
{
    struct worker *worker = group->shift.worker;
    uint64_t served = worker ? sbn_load(&worker_board(worker)->worker.exchanges) : 0;
    return MAX(served, group->exchanges);
}

void shift_stop(struct group *group)
{
    meter_read(group);
    group->exchanges = shift_exchanges(group);
    if (group->shift.worker)
        worker_release(group->shift.worker);
    group->shift.worker = NULL;
}

static void count_crash(const struct group *group, uint64_t now)
{
    struct totals *totals = &group->server->totals;
    totals->crashed_at[totals->crashes++ % CRASHES_KEPT] = now;
}

void shift_make_way(struct group *group, uint64_t now)
{
    /* Its neighbours' complaint can bring the next plan before its death is reported. */
    if (group->shift.worker && worker_has_hung_up(group->shift.worker)) {
        log_warning("group %s needs a new worker: pid %d has died", group->name,
                    worker_pid(group->shift.worker));
        count_crash(group, now);
    }
    shift_stop(group);
}

void shift_advance(struct group *group, const struct dispatch *order)
{
    struct board *board = worker_board(group->shift.worker);
    if (order->advance.phase == PHASE_ADMITTING) {
        board->orders.resume_at = group->shift.resume_at = order->advance.resume_at;
        board->orders.replays = order->advance.replays;
        board->orders.contact_count = order->advance.contact_count;
        for (uint32_t i = 0; i < order->advance.contact_count; i++) {
            const struct contact *contact = order->advance.contacts[i];
            memcpy(&board->orders.contacts[i], contact,
                   offsetof(struct contact, card.bytes) + contact->card.size);
        }
    }
    sbn_store(&board->orders.phase, order->advance.phase);
    worker_nudge(group->shift.worker);
}

void shift_watch(struct group *group, uint64_t sequence)
{
    sbn_store(&worker_board(group->shift.worker)->orders.watched, sequence);
    worker_nudge(group->shift.worker);
}

void shift_tell_departures(struct group *group)
{
    if (!group->shift.worker)
        return;
    uint8_t *departure = worker_board(group->shift.worker)->orders.departures;
    const struct member *member;
    DL_FOREACH (group->members, member)
        sbn_store(departure++, (uint8_t)member->departure);
    worker_nudge(group->shift.worker);
}

static void relay_phase(struct group *group, const struct board *board)
{
    uint32_t phase = sbn_load(&board->worker.phase);
    if (phase != group->shift.phase + 1)
        return;
    group->shift.phase = phase;
    group->server->totals.failed_start_at = 0;
    struct card card = board->worker.card;
    struct dispatch news = group_dispatch(group, DISPATCH_REACHED);
    news.reached.phase = (uint8_t)phase;
    news.reached.fewest_replies = board->worker.fewest_replies;
    news.reached.most_replies = board->worker.most_replies;
    news.reached.card = &card;
    peer_send(group->coordinator, &news);
}

static void relay_report(struct group *group, const struct board *board, uint64_t now)
{
    static struct report copy;
    const struct report *shared = &board->worker.report;
    uint64_t version = sbn_load(&board->worker.report_version);
    if (version == group->shift.report_version || version % 2)
        return;
    const struct member *member;
    uint32_t count;
    DL_COUNT(group->members, member, count);
    memcpy(&copy, shared, offsetof(struct report, ranks) + count * sizeof *copy.ranks);
    /* If it was rewritten meanwhile, another nudge follows. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (sbn_load(&board->worker.report_version) != version)
        return;
    group->shift.report_version = version;
    copy.count = count;
    for (uint32_t i = 0; i < count; i++)
        copy.ranks[i].posted_at = sbn_time_left(now, copy.ranks[i].posted_at);
    struct dispatch news = group_dispatch(group, DISPATCH_REPORT);
    news.report = &copy;
    peer_send(group->coordinator, &news);
}

static void relay_trouble(struct group *group, const struct board *board)
{
    struct sbn_error cause, why;
    if (group->shift.trouble_told || !sbn_load(&board->worker.troubled))
        return;
    group->shift.trouble_told = true;
    sbn_error_import(&cause, &board->worker.trouble);
    sbn_error_set(&why, cause.status, "on %s, %s", group->server->host, cause.text);
    if (why.status != SBN_ERR_NETWORK) {
        group_give_up(group, &why);
        return;
    }
    group->state = GROUP_PAUSED;
    group_send_trouble(group, TROUBLE_TRANSPORT, &why);
}

/* Returns what is wrong with the worker, or NULL. */
static const char *take_pulse(struct shift *shift, uint64_t now)
{
    struct board *board = worker_board(shift->worker);
    if (worker_fate(shift->worker) || now < shift->pulse_at)
        return worker_fate(shift->worker);
    if (worker_is_stopped(shift->worker))
        return "was stopped";
    shift->missed_pulses =
        sbn_load(&board->worker.echo) == shift->ping ? 0 : shift->missed_pulses + 1;
    if (shift->missed_pulses >=
        (shift->phase == PHASE_CONNECTED ? MOST_MISSED_PULSES : MOST_MISSED_PULSES_IN_SET_UP))
        return "stopped answering";
    shift->ping += shift->missed_pulses == 0;
    shift->pulse_at = now + PULSE;
    sbn_store(&board->orders.ping, shift->ping);
    worker_nudge(shift->worker);
    return NULL;
}

static void replace_worker(struct group *group, const char *fault, uint64_t now)
{
    struct shift *shift = &group->shift;
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_DAEMON, "the worker (pid %d on %s) %s", worker_pid(shift->worker),
                  group->server->host, fault);
    bool has_served = shift->resume_at && shift_exchanges(group) >= shift->resume_at;
    group->crashes = has_served || now - shift->started_at > YOUNG ? 1 : group->crashes + 1;
    count_crash(group, now);
    shift_stop(group);
    if (group->crashes >= MOST_CRASHES) {
        if (shift->phase == PHASE_NONE)
            group->server->totals.failed_start_at = now;
        sbn_error_append(&why, "; that makes %d in a row with no exchange served", group->crashes);
        group_give_up(group, &why);
        return;
    }
    log_warning("group %s needs a new worker: %s", group->name, why.text);
    group->state = GROUP_PAUSED;
    group_send_trouble(group, TROUBLE_CRASH, &why);
}

uint64_t shift_think(struct group *group, uint64_t now)
{
    struct shift *shift = &group->shift;
    if (!shift->worker)
        return SBN_NEVER;
    const struct board *board = worker_board(shift->worker);
    relay_phase(group, board);
    relay_report(group, board, now);
    relay_trouble(group, board);
    const char *fault = shift->worker ? take_pulse(shift, now) : NULL;
    if (fault)
        replace_worker(group, fault, now);
    return shift->worker ? shift->pulse_at : SBN_NEVER;
}
