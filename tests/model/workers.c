/* worker.h, played: the real phases and exchanges, a step at a time, over a transport that delays
 * and reorders. A worker dies with its daemon, and goes on while that is frozen. */
#include "daemon/syncbnd/worker.h"
#include "daemon/worker/allreduce.h"
#include "daemon/worker/exchange.h"
#include "proto/segment_file.h"
#include "tests/model/world.h"
#include "tests/support/expect.h"

#include <sys/mman.h>
#include <utlist.h>

struct packet {
    struct packet *prev, *next;
    uint64_t arrives_at;
    struct partial_buffer buffer;
};

struct worker {
    struct worker *prev, *next;
    int node;
    uint64_t *due_at;
    uint64_t acts_at;
    const char *fate;
    bool stopped;
    struct packet *inbox;
    struct exchange exchange;
    struct allreduce all;
    struct hub hub;
    struct board board;
    alignas(64) char room[PARTIAL_ROOM];
};

static struct worker *workers, *current;

static struct worker *neighbour_of(const struct worker *worker, int neighbour)
{
    struct worker *other;
    DL_FOREACH (workers, other)
        if (other->board.assignment.tag == worker->board.assignment.tag && !other->fate &&
            (int)other->board.assignment.node == worker->all.schedule.neighbours[neighbour])
            break;
    return other;
}

static void send_packet(void *context, int neighbour, const struct partial *message)
{
    struct worker *to = neighbour_of(context, neighbour);
    if (!to)
        return;
    struct packet *packet = allocate(1, sizeof *packet);
    memcpy(partial_reserve(&packet->buffer, partial_size(message)), message, partial_size(message));
    packet->arrives_at = world.now + world_delay();
    DL_APPEND(to->inbox, packet);
    world_due(packet->arrives_at);
}

static void drop_packet(struct worker *worker, struct packet *packet)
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
static sbn_status check_neighbours(const struct worker *worker, bool *reached,
                                   struct sbn_error *error)
{
    *reached = true;
    for (int i = 0; i < worker->all.schedule.neighbour_count; i++) {
        const struct worker *other = neighbour_of(worker, i);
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

struct worker *worker_start(struct server *server, const struct assignment *assignment,
                            const int *segments, int doorbell, uint64_t *due_at,
                            struct sbn_error *error)
{
    static const struct transport transport = {.start = start, .progress = progress};
    /* Most of it is never touched. */
    struct worker *worker =
        mmap(NULL, sizeof *worker, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    worker->node = world_node_of(server);
    worker->due_at = due_at;
    worker->acts_at = world.now + world_delay();
    worker->board.assignment = *assignment;
    worker->exchange = (struct exchange){&worker->hub, assignment->nodes > 1 ? &transport : NULL,
                                         .total = (void *)worker->room};
    EXPECT(!hub_open(&worker->hub, &worker->board, segments, error));
    DL_APPEND(workers, worker);
    world_due(worker->acts_at);
    return worker;
}

struct board *worker_board(const struct worker *worker)
{
    return (struct board *)&worker->board;
}

int worker_pid(const struct worker *worker)
{
    return 1;
}

void worker_nudge(struct worker *worker)
{
    world_due(world.now);
}

const char *worker_fate(const struct worker *worker)
{
    return worker->fate;
}

bool worker_has_hung_up(const struct worker *worker)
{
    return worker->fate;
}

bool worker_is_stopped(const struct worker *worker)
{
    return worker->stopped && worker->node % 2;
}

void worker_release(struct worker *worker)
{
    struct packet *packet, *next;
    DL_FOREACH_SAFE (worker->inbox, packet, next)
        drop_packet(worker, packet);
    for (int rank = 0; rank < worker->hub.size; rank++)
        sbn_segment_unmap(worker->hub.segments[rank]);
    allreduce_free(&worker->all);
    DL_DELETE(workers, worker);
    munmap(worker, sizeof *worker);
}

static void kill_worker(struct worker *worker)
{
    worker->fate = "was killed";
    *worker->due_at = 0;
}

static sbn_status set_up(struct worker *worker, struct sbn_error *error)
{
    struct board *board = &worker->board;
    const struct assignment *assignment = &board->assignment;
    uint32_t next = board->worker.phase + 1;
    bool reached = true;
    if (next != PHASE_OPEN && board->orders.phase < next)
        return SBN_OK;
    if (next == PHASE_ADMITTING) {
        hub_resume(&worker->hub, board->orders.resume_at, board->orders.replays);
        allreduce_init(&worker->all, (int)assignment->node, (int)assignment->nodes, assignment->tag,
                       worker->hub.sequence, send_packet, worker);
    }
    if (next == PHASE_CONNECTED && check_neighbours(worker, &reached, error))
        return error->status;
    if (reached) {
        board->worker.phase = next;
        *worker->due_at = 0;
        world_due(world.now);
    }
    return SBN_OK;
}

static sbn_status serve(struct worker *worker, struct sbn_error *error)
{
    struct hub *hub = &worker->hub;
    uint64_t before[WORLD_RANKS] = {0};
    for (int rank = 0; rank < hub->size; rank++)
        before[rank] = hub->segments[rank]->worker.replied;
    struct step_result result;
    current = worker;
    if (exchange_step(&worker->exchange, true, world.now, &result, error))
        return error->status;
    if (result.reported)
        *worker->due_at = 0;
    world_due(result.has_news ? world.now : reporter_deadline(&worker->exchange.reporter, hub));
    if (result.replied && world.kill_in_next_reply) {
        /* It has published the reply to only some ranks. */
        for (int rank = random_below(&world.random, hub->size + 1); rank < hub->size; rank++)
            hub->segments[rank]->worker.replied = before[rank];
        world.kill_in_next_reply = false;
        kill_worker(worker);
    }
    return SBN_OK;
}

void workers_step(void)
{
    struct worker *worker;
    DL_FOREACH (workers, worker) {
        struct board *board = &worker->board;
        if (worker->fate || worker->stopped)
            continue;
        board->worker.echo = board->orders.ping;
        if (worker->acts_at > world.now) {
            world_due(worker->acts_at);
        } else if (!board->worker.troubled && (board->worker.phase < PHASE_CONNECTED
                                                   ? set_up
                                                   : serve)(worker, &board->worker.trouble)) {
            board->worker.troubled = true;
            *worker->due_at = 0;
        }
    }
}

int workers_count(void)
{
    const struct worker *worker;
    int count;
    DL_COUNT(workers, worker, count);
    return count;
}

static struct worker *choose(void)
{
    struct worker *worker = workers;
    for (int skipped = random_below(&world.random, workers_count()); worker && skipped > 0;
         skipped--)
        worker = worker->next;
    return worker;
}

void workers_kill_one(void)
{
    struct worker *worker = choose();
    if (worker)
        kill_worker(worker);
}

void workers_stop_one(void)
{
    struct worker *worker = choose();
    if (worker)
        worker->stopped = true;
}

void workers_lose_a_message(void)
{
    struct worker *worker;
    DL_FOREACH (workers, worker) {
        if (worker->inbox) {
            drop_packet(worker, worker->inbox);
            return;
        }
    }
}
