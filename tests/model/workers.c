/* process.h, simulated: the real phases and exchanges, a step at a time, over a transport that
 * delays and reorders. A worker dies with its daemon, and goes on while that is frozen. */
#include "daemon/node/process.h"
#include "daemon/worker/exchange.h"
#include "proto/segment_file.h"
#include "tests/model/half_replies.h"
#include "tests/support/expect.h"
#include "tests/support/partials.h"

#include <sys/mman.h>
#include <utlist.h>

struct packet {
    struct packet *prev, *next;
    uint64_t arrives_at;
    struct partial_buffer buffer;
};

struct process {
    struct process *prev, *next;
    int node;
    bool has_news;
    uint64_t acts_at;
    const char *exit_reason;
    bool stopped;
    struct packet *inbox;
    struct exchange exchange;
    struct allreduce all;
    struct local_ranks local;
    struct worker_control control;
    alignas(64) char room[PARTIAL_ROOM];
};

static struct process *workers, *current;

static struct process *neighbour_of(const struct process *worker, int neighbour)
{
    struct process *other;
    DL_FOREACH (workers, other)
        if (other->control.config.tag == worker->control.config.tag && !other->exit_reason &&
            (int)other->control.config.node == worker->all.schedule.neighbours[neighbour])
            break;
    return other;
}

static void send_packet(void *context, int neighbour, const struct partial *message)
{
    struct process *to = neighbour_of(context, neighbour);
    if (!to)
        return;
    struct packet *packet = allocate(1, sizeof *packet);
    memcpy(partial_reserve(&packet->buffer, partial_size(message)), message, partial_size(message));
    packet->arrives_at = world.now + world_delay();
    DL_APPEND(to->inbox, packet);
    world_due(packet->arrives_at);
}

static void drop_packet(struct process *worker, struct packet *packet)
{
    DL_DELETE(worker->inbox, packet);
    free(packet->buffer.partial);
    free(packet);
}

static sbn_status start(const struct partial *own, struct sbn_error *error)
{
    allreduce_start(&current->all, own);
    return SBN_OK;
}

/* The loss of a neighbour is noticed only at times. */
static sbn_status check_neighbours(const struct process *worker, bool *reached,
                                   struct sbn_error *error)
{
    *reached = true;
    for (int i = 0; i < worker->all.schedule.neighbour_count; i++) {
        const struct process *other = neighbour_of(worker, i);
        *reached &= other && world_connects(worker->node, other->node);
        if (!other && random_below(&world.random, 4) == 0)
            return sbn_fail(error, SBN_ERR_NETWORK, "a neighbour has gone");
    }
    return SBN_OK;
}

static sbn_status progress(const struct partial **total, struct sbn_error *error)
{
    bool reached;
    struct packet *packet, *next;
    if (check_neighbours(current, &reached, error))
        return error->status;
    DL_FOREACH_SAFE (current->inbox, packet, next) {
        if (world.nodes[current->node].cut_until > world.now)
            break;
        if (packet->arrives_at > world.now) {
            world_due(packet->arrives_at);
            continue;
        }
        const struct partial *message = packet->buffer.partial;
        if (allreduce_deliver(&current->all, message, partial_size(message), error))
            return error->status;
        drop_packet(current, packet);
    }
    return allreduce_advance(&current->all, total, error);
}

struct process *process_start(const struct node *node, const struct worker_config *config,
                              const int *segments, int doorbell, struct sbn_error *error)
{
    static const struct transport transport = {.start = start, .progress = progress};
    /* Most of it is never touched. */
    struct process *worker =
        mmap(NULL, sizeof *worker, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    worker->node = world_node_of(node);
    worker->acts_at = world.now + world_delay();
    worker->control.config = *config;
    worker->exchange = (struct exchange){&worker->local, config->nodes > 1 ? &transport : NULL,
                                         .total = (void *)worker->room};
    EXPECT(!local_ranks_open(&worker->local, &worker->control, segments, error));
    DL_APPEND(workers, worker);
    world_due(worker->acts_at);
    return worker;
}

struct worker_control *process_control(const struct process *process)
{
    return (struct worker_control *)&process->control;
}

int process_pid(const struct process *process)
{
    return 1;
}

void process_notify(struct process *process)
{
    world_due(world.now);
}

sbn_status process_prepare(struct node *node, struct sbn_error *error)
{
    return SBN_OK;
}

bool process_take_news(struct process *process)
{
    bool has_news = process->has_news;
    process->has_news = false;
    return has_news;
}

const char *process_exit_reason(const struct process *process)
{
    return process->exit_reason;
}

bool process_has_hung_up(const struct process *process)
{
    return process->exit_reason;
}

bool process_is_stopped(const struct process *process)
{
    return (process->stopped && process->node % 2) ||
           world.nodes[process->node].workers_stopped_until > world.now;
}

void process_release(struct process *process)
{
    struct packet *packet, *next;
    DL_FOREACH_SAFE (process->inbox, packet, next)
        drop_packet(process, packet);
    for (int rank = 0; rank < process->local.size; rank++)
        sbn_segment_unmap(process->local.segments[rank]);
    allreduce_free(&process->all);
    DL_DELETE(workers, process);
    munmap(process, sizeof *process);
}

static void kill_worker(struct process *worker)
{
    worker->exit_reason = "was killed";
    worker->has_news = true;
}

static sbn_status set_up(struct process *worker, struct sbn_error *error)
{
    struct worker_control *control = &worker->control;
    const struct worker_config *config = &control->config;
    uint32_t next = control->worker.phase + 1;
    bool reached = true;
    if (next != PHASE_OPEN && control->commands.phase < next)
        return SBN_OK;
    if (next == PHASE_ADMITTING) {
        local_ranks_resume(&worker->local, control->commands.resume_at, control->commands.replays);
        allreduce_init(&worker->all, (int)config->node, (int)config->nodes, config->tag,
                       worker->local.sequence, send_packet, worker);
    }
    if (next == PHASE_CONNECTED && check_neighbours(worker, &reached, error))
        return error->status;
    if (reached) {
        control->worker.phase = next;
        worker->has_news = true;
        world_due(world.now);
    }
    return SBN_OK;
}

static sbn_status serve(struct process *worker, struct sbn_error *error)
{
    struct local_ranks *local = &worker->local;
    struct before_reply before[WORLD_RANKS];
    if (world.kill_in_next_reply)
        remember_segments(local, before);
    struct step_result result;
    current = worker;
    if (exchange_step(&worker->exchange, true, world.now, &result, error))
        return error->status;
    if (result.reported)
        worker->has_news = true;
    world_due(result.has_news ? world.now : reporter_deadline(&worker->exchange.reporter, local));
    if (result.replied && world.kill_in_next_reply) {
        undo_part_of_the_reply(local, before);
        world.kill_in_next_reply = false;
        kill_worker(worker);
    }
    return SBN_OK;
}

void workers_step(void)
{
    struct process *worker;
    DL_FOREACH (workers, worker) {
        struct worker_control *control = &worker->control;
        if (worker->exit_reason || worker->stopped || process_is_stopped(worker))
            continue;
        control->worker.echo = control->commands.heartbeat;
        if (worker->acts_at > world.now) {
            world_due(worker->acts_at);
        } else if (!control->worker.has_failed && (control->worker.phase < PHASE_CONNECTED
                                                       ? set_up
                                                       : serve)(worker, &control->worker.error)) {
            control->worker.has_failed = true;
            worker->has_news = true;
        }
    }
}

int workers_count(void)
{
    const struct process *worker;
    int count;
    DL_COUNT(workers, worker, count);
    return count;
}

static struct process *choose(void)
{
    struct process *worker = workers;
    for (int skipped = random_below(&world.random, workers_count()); worker && skipped > 0;
         skipped--)
        worker = worker->next;
    return worker;
}

void workers_kill_one(void)
{
    struct process *worker = choose();
    if (worker)
        kill_worker(worker);
}

void workers_stop_one(void)
{
    struct process *worker = choose();
    if (worker)
        worker->stopped = true;
}

void workers_lose_a_message(void)
{
    struct process *worker;
    DL_FOREACH (workers, worker) {
        if (worker->inbox) {
            drop_packet(worker, worker->inbox);
            return;
        }
    }
}
