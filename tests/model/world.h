/* A cluster on simulated time. The daemons' groups, the coordinator, the messages, the segments
 * and the workers' exchanges are the code that ships. The network, the processes and the ranks are
 * simulated here.
 */
#pragma once

#include "client/stopwatch.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/node/node.h"
#include "tests/support/random.h"

enum { WORLD_NODES = 5, WORLD_RANKS = 8, WORLD_CHANNELS = 5 };

struct world_node {
    struct node node; /* first, so that the one is the other */
    struct coordinator coordinator;
    char host[HOST_NAME_SIZE];
    bool alive;
    uint64_t returns_at, cut_until, frozen_until, workers_stopped_until;
};

struct world {
    struct random random;
    uint64_t now;
    uint64_t next_at; /* the earliest thing that is known to be due */
    int node_count;
    struct world_node nodes[WORLD_NODES];
    uint64_t longest_delay;
    bool kill_in_next_reply, kill_in_next_start;
    bool checks_replies;
};

extern struct world world;

static inline void world_due(uint64_t at)
{
    world.next_at = at < world.next_at ? at : world.next_at;
}

static inline uint64_t world_delay(void)
{
    double share = random_uniform(&world.random);
    return 1000 + (uint64_t)(share * share * share * (double)world.longest_delay);
}

static inline bool world_connects(int a, int b)
{
    return a == b ||
           (world.nodes[a].cut_until <= world.now && world.nodes[b].cut_until <= world.now);
}

static inline bool world_daemon_runs(int node)
{
    return world.nodes[node].alive && world.nodes[node].frozen_until <= world.now;
}

static inline int world_node_of(const void *node)
{
    return (int)((const struct world_node *)node - world.nodes);
}

/* world.c */
void world_begin(uint32_t seed, int nodes);
void world_kill_daemon(int index, uint64_t absence);

/* Does what is due, and moves the clock to the next thing, or to `limit`. */
void world_step(uint64_t limit);
void world_end(void);

/* network.c */
void network_step(void);
void network_lose_daemon(int node);
void network_break_one(void);

/* Hands a node a message from another, as if over their connection. For fuzzing. */
void network_inject(int to, bool from_its_coordinator, struct cluster_message *message);

/* workers.c */
void workers_step(void);

/* Each picks at random, and does nothing if there is no worker. */
void workers_kill_one(void);
void workers_stop_one(void);
void workers_lose_a_message(void);
int workers_count(void);

/* ranks.c */
enum rank_state { RANK_JOINING, RANK_WORKING, RANK_LEAVING, RANK_DONE, RANK_FAILED, RANK_KILLED };

struct world_gpu {
    uint32_t slot;
    int in_flight;
    struct world_store {
        uint64_t *word, value;
    } stores[SBN_HEADER_WORDS + 2 * WORLD_CHANNELS];
};

struct world_rank {
    int job, rank, size, node;
    int steps; /* then it leaves, or hangs: with a GPU, in the middle of the next */
    enum rank_state state;
    struct sbn_error error;

    int segment_file;
    struct sbn_segment *segment;
    struct client client;
    bool connected, ended, has_asked_to_leave, hangs;
    uint64_t acts_at, suspended_until;
    struct sbn_stopwatch stopwatch;
    uint64_t begun, collected; /* exchanges */
    bool has_gpu, is_in_words;
    struct world_gpu gpu;
};

extern struct world_rank world_ranks[2 * WORLD_RANKS];
extern int world_rank_count;

#define WORLD_ID "syncbn-000102030405060708090a0b0c0d0e0f@10.0.0.1:1"
#define WORLD_TIMEOUT (300 * SBN_SECOND)

/* All jobs have the same id. Each reply is checked as it comes. */
void ranks_start_job(int job, int size, const int *placement, int steps);
void ranks_step(void);
void ranks_kill(struct world_rank *rank);
void ranks_lose_daemon(int node);
bool ranks_are_finished(void);

/* exchanges.c */
void exchanges_begin(struct world_rank *rank, bool in_words);

/* Returns whether the rank has the reply. */
bool exchanges_go_on(struct world_rank *rank);
