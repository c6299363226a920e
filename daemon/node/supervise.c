#include "daemon/node/supervise.h"

#include "daemon/node/process.h"
#include "daemon/node/stats.h"

#include <sys/eventfd.h>

#define HEARTBEAT (500 * SBN_MILLISECOND)

/* A worker that starts a GPU or a fabric cannot answer for a while. Heartbeats are counted rather
 * than timed, since the daemon may have been suspended too. */
enum { MOST_MISSED_HEARTBEATS = 6, MOST_MISSED_HEARTBEATS_AT_START = 120 };

/* A death counts against the group only if the worker was young and had served nothing. */
#define YOUNG (5 * SBN_SECOND)
enum { MOST_CRASHES = 10 };

static sbn_status configure(const struct group *group, struct worker_config *config, int *segments,
                            struct sbn_error *error)
{
    const struct placement *placement = &group->placement;
    *config = *group->node->worker;
    config->node = placement->node;
    config->nodes = placement->topology.nodes;
    /* A worker on its own loads UCX too, and needs none of its settings. */
    config->is_tcp_only = placement->fallback.status || config->nodes == 1;
    if (address_is_wildcard(&config->ip))
        config->ip = placement->topology.names[placement->node].address;
    memcpy(config->name, group->name, sizeof group->name);
    memcpy(&config->tag, placement->incarnation, sizeof config->tag);
    config->tag += placement->generation;
    const struct rank *first = group->ranks.list, *with_gpu = NULL;
    FOR_EACH (rank, group->ranks.list) {
        segments[config->ranks++] = rank->segment;
        if (!with_gpu && rank->gpu.known && !*rank->gpu.problem)
            with_gpu = rank;
    }
    if (with_gpu)
        memcpy(config->gpu, with_gpu->gpu.uuid, sizeof config->gpu);
    else if (uses_nccl(config) && first)
        return sbn_fail(
            error, SBN_ERR_CUDA,
            "the transport is NCCL, which needs a GPU, but no rank on %s has one (rank %d: %s)",
            group->node->host, first->number, first->gpu.problem);
    return SBN_OK;
}

sbn_status supervise_start(struct group *group, uint64_t now, struct sbn_error *error)
{
    struct supervised_worker *worker = &group->worker;
    struct worker_config config;
    int segments[SBN_MAX_NODE_RANKS];
    if (configure(group, &config, segments, error))
        return error->status;
    *worker = (struct supervised_worker){.ranks = (int)config.ranks,
                                         .started_at = now,
                                         .heartbeat_at = now + HEARTBEAT,
                                         .doorbell = worker->doorbell < 0
                                                         ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
                                                         : worker->doorbell,
                                         .crashes = worker->crashes,
                                         .exchanges = worker->exchanges};
    if (worker->doorbell < 0)
        sbn_error_set(error, SBN_ERR_SYSTEM, "the daemon cannot make a doorbell: %m");
    else
        worker->process = process_start(group->node, &config, segments, worker->doorbell, error);
    if (!worker->process) {
        group->node->totals.failed_start_at = now;
        return error->status;
    }
    log_debug("group %s: its worker is pid %d", group->name, process_pid(worker->process));
    stats_restart(group, now);
    return SBN_OK;
}

uint64_t supervise_exchanges(const struct group *group)
{
    const struct process *process = group->worker.process;
    uint64_t served = process ? sbn_load_seq_cst(&process_control(process)->worker.exchanges) : 0;
    return MAX(served, group->worker.exchanges);
}

void supervise_stop(struct group *group)
{
    stats_read(group);
    group->worker.exchanges = supervise_exchanges(group);
    if (group->worker.process)
        process_release(group->worker.process);
    group->worker.process = NULL;
}

static void count_crash(struct totals *totals, uint64_t now)
{
    totals->crashed_at[totals->crashes++ % CRASHES_KEPT] = now;
}

void supervise_retire(struct group *group, uint64_t now)
{
    /* Its neighbours' complaint can bring the next START before its death is reported. */
    if (group->worker.process && process_has_hung_up(group->worker.process)) {
        log_warning("group %s needs a new worker: pid %d has died", group->name,
                    process_pid(group->worker.process));
        count_crash(&group->node->totals, now);
    }
    supervise_stop(group);
}

void supervise_command(struct group *group, const struct cluster_message *message)
{
    struct worker_control *control = process_control(group->worker.process);
    if (message->type == CLUSTER_ADVANCE && message->advance.phase == PHASE_ADMITTING) {
        control->commands.resume_at = group->worker.resume_at = message->advance.resume_at;
        control->commands.replays = message->advance.replays;
        control->commands.remote_count = message->advance.remote_count;
        for (uint32_t i = 0; i < message->advance.remote_count; i++) {
            const struct remote_worker *remote = message->advance.remotes[i];
            memcpy(&control->commands.remotes[i], remote,
                   offsetof(struct remote_worker, address.bytes) + remote->address.size);
        }
    }
    if (message->type == CLUSTER_ADVANCE)
        sbn_store_release(&control->commands.phase, message->advance.phase);
    else
        sbn_store_release(&control->commands.watched, message->watch);
    process_notify(group->worker.process);
}

static void relay_departures(const struct group *group, struct worker_control *control)
{
    uint8_t *departure = control->commands.departures;
    bool changed = false;
    FOR_EACH (rank, group->ranks.list) {
        changed |= *departure != rank->departure;
        sbn_store_release(departure++, (uint8_t)rank->departure);
    }
    if (changed)
        process_notify(group->worker.process);
}

static void relay_phase(struct group *group, const struct worker_control *control)
{
    uint32_t phase = sbn_load_seq_cst(&control->worker.phase);
    if (phase != group->worker.phase + 1 || phase > PHASE_CONNECTED)
        return;
    group->worker.phase = phase;
    group->node->totals.failed_start_at = 0;
    struct worker_address address = control->worker.address;
    struct cluster_message message = group_message(group, CLUSTER_REACHED);
    message.reached.phase = (uint8_t)phase;
    message.reached.fewest_replies = control->worker.fewest_replies;
    message.reached.most_replies = control->worker.most_replies;
    message.reached.address = &address;
    send_to_coordinator(group, &message);
}

static void relay_report(struct group *group, const struct worker_control *control, uint64_t now)
{
    static struct exchange_report copy;
    uint32_t count = group->worker.ranks;
    uint64_t version = sbn_load_seq_cst(&control->worker.report_version);
    if (version == group->worker.report_version || version % 2)
        return;
    memcpy(&copy, &control->worker.report,
           offsetof(struct exchange_report, ranks) + count * sizeof *copy.ranks);
    /* If it was rewritten meanwhile, another notification follows. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (sbn_load_seq_cst(&control->worker.report_version) != version)
        return;
    group->worker.report_version = version;
    copy.count = count;
    for (uint32_t i = 0; i < count; i++)
        copy.ranks[i].posted_at = sbn_time_left(now, copy.ranks[i].posted_at);
    struct cluster_message message = group_message(group, CLUSTER_REPORT);
    message.report = &copy;
    send_to_coordinator(group, &message);
}

/* Returns what is wrong with the worker, or NULL. */
static const char *check_heartbeat(struct supervised_worker *worker, struct worker_control *control,
                                   bool is_awaited, uint64_t now)
{
    if (process_exit_reason(worker->process) || now < worker->heartbeat_at)
        return process_exit_reason(worker->process);
    worker->heartbeat_at = now + HEARTBEAT;
    /* It may be suspended with its job, and be resumed after this daemon. */
    if (process_is_stopped(worker->process))
        return is_awaited ? "was stopped" : NULL;
    bool has_answered = sbn_load_seq_cst(&control->worker.echo) == worker->heartbeat;
    worker->missed_heartbeats = has_answered ? 0 : worker->missed_heartbeats + 1;
    if (worker->missed_heartbeats >= (worker->phase == PHASE_CONNECTED
                                          ? MOST_MISSED_HEARTBEATS
                                          : MOST_MISSED_HEARTBEATS_AT_START))
        return "stopped answering";
    worker->heartbeat += has_answered;
    sbn_store_release(&control->commands.heartbeat, worker->heartbeat);
    process_notify(worker->process);
    return NULL;
}

static enum fault_kind take_crash(struct group *group, const char *symptom, uint64_t now,
                                  struct sbn_error *why)
{
    struct supervised_worker *worker = &group->worker;
    sbn_error_set(why, SBN_ERR_DAEMON, "the worker (pid %d on %s) %s", process_pid(worker->process),
                  group->node->host, symptom);
    bool has_served = worker->resume_at && supervise_exchanges(group) >= worker->resume_at;
    worker->crashes = has_served || now - worker->started_at > YOUNG ? 1 : worker->crashes + 1;
    count_crash(&group->node->totals, now);
    supervise_stop(group);
    if (worker->crashes < MOST_CRASHES) {
        log_warning("group %s needs a new worker: %s", group->name, why->text);
        bool hangs = worker->missed_heartbeats > MOST_MISSED_HEARTBEATS;
        struct setback setback = {hangs ? SETBACK_HANG : SETBACK_CRASH, worker->phase >= PHASE_OPEN,
                                  worker->phase == PHASE_CONNECTED, worker->crashes};
        return points_to_the_fabric(setback) ? FAULT_START : FAULT_WORKER;
    }
    if (worker->phase == PHASE_NONE)
        group->node->totals.failed_start_at = now;
    sbn_error_append(why, "; that makes %d in a row with no exchange served", worker->crashes);
    return FAULT_FATAL;
}

bool supervise_tick(struct group *group, bool is_awaited, uint64_t now, uint8_t *kind,
                    struct sbn_error *why)
{
    struct worker_control *control = process_control(group->worker.process);
    relay_departures(group, control);
    relay_phase(group, control);
    relay_report(group, control, now);
    if (!group->worker.error_is_told && sbn_load_seq_cst(&control->worker.has_failed)) {
        struct sbn_error cause;
        group->worker.error_is_told = true;
        sbn_error_import(&cause, &control->worker.error);
        sbn_error_set(why, cause.status, "on %s, %s", group->node->host, cause.text);
        *kind = cause.status == SBN_ERR_NETWORK ? FAULT_TRANSPORT : FAULT_FATAL;
        return true;
    }
    const char *symptom = check_heartbeat(&group->worker, control, is_awaited, now);
    if (symptom)
        *kind = (uint8_t)take_crash(group, symptom, now, why);
    return symptom != NULL;
}
