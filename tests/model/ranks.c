/* Clients of the daemon, simulated, with ranks behind them that do as the library does. They are
 * patient when they leave, so no fault excuses a failure. */
#include "proto/segment_file.h"
#include "tests/model/world.h"
#include "tests/support/expect.h"

#include <fcntl.h>
#include <unistd.h>

struct world_rank world_ranks[2 * WORLD_RANKS];
int world_rank_count;

static struct world_rank *rank_of(const struct client *client)
{
    return &world_ranks[client->uid];
}

static void finish(struct world_rank *rank, enum rank_state state)
{
    rank->state = state;
    close(rank->segment_file);
    sbn_segment_unmap(rank->segment);
    rank->segment = NULL;
    world_due(world.now);
}

static void send_message(struct client *client, enum sbn_message_type type, const void *body,
                         int descriptor)
{
    struct world_rank *rank = rank_of(client);
    if (type == SBN_MESSAGE_JOINED && rank->state == RANK_JOINING)
        rank->state = RANK_WORKING;
    world_due(type == SBN_MESSAGE_JOINED ? world.now : SBN_NEVER);
    if (type == SBN_MESSAGE_NOTICE || type == SBN_MESSAGE_JOINED ||
        type == SBN_MESSAGE_GET_LOCATION || rank->state > RANK_LEAVING)
        return;
    if (type != SBN_MESSAGE_RELEASED)
        rank->error = *(const struct sbn_error *)body;
    if (rank->state == RANK_LEAVING)
        finish(rank, RANK_DONE);
    else if (type == SBN_MESSAGE_ENDED && rank->state == RANK_WORKING)
        rank->ended = true;
    else
        finish(rank, RANK_FAILED);
    world_due(world.now);
}

static void tell_node(struct world_rank *rank, struct node_event event)
{
    event.client = &rank->client;
    node_step(&world.nodes[rank->node].node, event, world.now);
}

static void close_client(struct client *client, const struct sbn_error *refusal)
{
    if (refusal)
        send_message(client, SBN_MESSAGE_FAILURE, refusal, -1);
    if (client->rank)
        tell_node(rank_of(client), (struct node_event){.type = NODE_DISCONNECT});
    rank_of(client)->connected = false;
}

void ranks_start_job(int job, int size, const int *placement, int steps)
{
    for (int i = 0; i < size; i++) {
        struct world_rank *rank = &world_ranks[world_rank_count];
        *rank = (struct world_rank){
            job,
            i,
            size,
            placement[i],
            steps,
            .client = {100 * job + i + 1, world_rank_count++, send_message, .close = close_client},
            .acts_at = world.now + 3 * world_delay(),
            .has_gpu = random_below(&world.random, 2),
            .stopwatch = {WORLD_TIMEOUT, .read_at = world.now}};
        EXPECT(!sbn_segment_create(&rank->segment_file, &rank->segment, &rank->error));
        for (int byte = 0; byte < SBN_NONCE_SIZE; byte++)
            rank->segment->identity.nonce[byte] = (uint8_t)random_below(&world.random, 256);
    }
}

static void offer(struct world_rank *rank)
{
    struct sbn_join join = {WORLD_ID, rank->rank, rank->size, WORLD_TIMEOUT,
                            .has_joined = rank->state != RANK_JOINING};
    rank->connected = true;
    rank->has_asked_to_leave = false;
    tell_node(rank, (struct node_event){NODE_JOIN, .join = &join,
                                        .segment = fcntl(rank->segment_file, F_DUPFD_CLOEXEC, 0)});
}

static void work(struct world_rank *rank)
{
    if (rank->collected < rank->begun) {
        const bool is_posting = rank->gpu.in_flight > 0;
        if (exchanges_go_on(rank)) {
            rank->collected = rank->begun;
            rank->acts_at = world.now + world_delay();
        } else if (is_posting) {
            rank->acts_at = world.now + world_delay() / 8;
        } else if (rank->ended) {
            finish(rank, RANK_FAILED);
        }
    } else if (rank->begun < (uint64_t)rank->steps || (rank->hangs && rank->has_gpu)) {
        bool is_last = rank->begun == (uint64_t)rank->steps;
        exchanges_begin(rank, rank->has_gpu && (is_last || random_below(&world.random, 4) > 0));
        rank->acts_at = world.now + 1;
    } else if (!rank->hangs) {
        rank->state = RANK_LEAVING;
        rank->acts_at = world.now + 1;
        if (rank->ended)
            finish(rank, RANK_DONE);
    }
}

/* If a daemon has been lost since another rank went, nobody will release this one. */
static bool leaves_in_vain(const struct world_rank *rank)
{
    bool has_lost_one = false;
    for (const struct world_rank *other = world_ranks; other < world_ranks + world_rank_count;
         other++)
        has_lost_one |= other->job == rank->job && other->state > RANK_LEAVING;
    uint64_t give_up_at = MAX(rank->acts_at, rank->suspended_until) + WORLD_TIMEOUT / 4;
    world_due(give_up_at > world.now ? give_up_at : SBN_NEVER);
    return has_lost_one && world.now >= give_up_at;
}

static void keep_time(struct world_rank *rank, bool is_heard)
{
    const struct sbn_segment *segment = rank->segment;
    EXPECT(segment);
    uint64_t sequence =
        rank->state == RANK_JOINING ? 0
        : rank->state == RANK_WORKING && segment->rank.posted > segment->worker.replied
            ? segment->rank.posted
            : SBN_NO_WAIT;
    if (sbn_stopwatch_read(&rank->stopwatch, sequence, world.now) && rank->connected && is_heard)
        tell_node(rank, (struct node_event){NODE_WAITING, .wait = &rank->stopwatch.wait});
    if (sequence != SBN_NO_WAIT)
        world_due(world.now + sbn_stopwatch_pause(&rank->stopwatch));
}

void ranks_step(void)
{
    for (struct world_rank *rank = world_ranks; rank < world_ranks + world_rank_count; rank++) {
        bool is_heard = world_daemon_runs(rank->node);
        if (rank->state > RANK_LEAVING && rank->connected && is_heard)
            close_client(&rank->client, NULL);
        if (rank->suspended_until > world.now) {
            world_due(rank->suspended_until);
            continue;
        }
        if (rank->state == RANK_LEAVING && rank->connected && is_heard &&
            !rank->has_asked_to_leave) {
            tell_node(rank, (struct node_event){NODE_LEAVE, .last_reply = rank->collected});
            rank->has_asked_to_leave = true;
        }
        if (rank->state <= RANK_LEAVING && rank->acts_at <= world.now) {
            if (!rank->connected && !rank->ended && is_heard) {
                offer(rank);
                rank->acts_at = world.now + 1;
            } else if (rank->state == RANK_WORKING) {
                work(rank);
            }
        }
        if (rank->state == RANK_LEAVING && leaves_in_vain(rank))
            finish(rank, RANK_DONE);
        if (rank->state <= RANK_LEAVING)
            keep_time(rank, is_heard);
        if (rank->acts_at > world.now)
            world_due(rank->acts_at);
    }
}

void ranks_kill(struct world_rank *rank)
{
    if (rank->state <= RANK_LEAVING)
        finish(rank, RANK_KILLED);
}

void ranks_lose_daemon(int node)
{
    for (struct world_rank *rank = world_ranks; rank < world_ranks + world_rank_count; rank++) {
        if (rank->node == node) {
            rank->connected = false;
            rank->acts_at = world.now + world_delay();
            world_due(rank->acts_at);
        }
    }
}

bool ranks_are_finished(void)
{
    for (int i = 0; i < world_rank_count; i++)
        if (world_ranks[i].state <= RANK_LEAVING)
            return false;
    return true;
}
