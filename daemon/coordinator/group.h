/* One incarnation of a group across all of its nodes, as its coordinator knows it. An id may have
 * several at once, and one more group that collects the ranks which have no incarnation yet.
 *
 * Any file here may read all of it. Each part has one writer. */
#pragma once

#include "daemon/coordinator/diagnose.h"
#include "daemon/net/net.h"

/* In the three states of the bootstrap, it waits for all workers to reach that phase. */
enum global_state {
    GLOBAL_RENDEZVOUS, /* ranks are missing, or it pauses before the next generation */
    GLOBAL_OPENING = PHASE_OPEN,
    GLOBAL_ADMITTING = PHASE_ADMITTING,
    GLOBAL_CONNECTING = PHASE_CONNECTED,
    GLOBAL_RUNNING,
    GLOBAL_ENDED, /* it is kept a while, for ranks that were away */
};

struct global_lifecycle {
    enum global_state state;
    uint64_t since, restart_at, forget_at;
    struct sbn_error error; /* why it ended, or why its last generation did, until the next runs */
    bool error_is_notice;   /* the ranks should hear of it while they wait */
    enum end_kind end_kind;
    int restarts;              /* since a generation ran */
    int transport_failures;    /* since an exchange, with no other cause in sight */
    int fabric_failures;       /* likewise, but in any state */
    struct sbn_error fallback; /* why the fabric was given up, if it was */
};

struct registered_rank {
    struct peer *peer;           /* its node; NULL while that is lost */
    bool known;                  /* the fields below are set */
    bool has_incarnation;        /* its node has been told the incarnation */
    bool was_silent, was_closed; /* the connection to its node, when that was lost */
    uint8_t departure;
    uint8_t nonce[SBN_NONCE_SIZE];
    int pid;
    uint64_t timeout_ns;
};

struct registry {
    struct registered_rank *ranks;
    int registered, departed;
    uint64_t arrivals;
    uint32_t newest_generation;    /* that any node has had */
    bool has_run;                  /* some rank has heard that it has joined */
    bool requires_fabric;          /* some node does */
    struct sbn_error no_fabric;    /* why some node will not use it */
    struct sbn_error last_refusal; /* often the reason why the group does not form */
};

/* A node's ranks, in `ranks_by_node`. */
struct placed_node {
    int first, count;
};

/* While its ranks are missing. */
struct awaited_node {
    struct peer *daemon;
    uint64_t asked_at, empty_at;      /* when it last answered that it has no ranks */
    uint64_t back_since, ended_since; /* by the clock of the waits */
};

struct starting_node {
    enum phase phase;
    struct remote_worker worker;
};

struct reporting_node {
    uint64_t sequence; /* of its last report */
    struct sbn_error rejection, abandonment;
};

/* By a node's number in the topology. Each generation starts these from zeros. */
struct group_nodes {
    struct placed_node *placed;       /* writer: placement.c */
    struct awaited_node *awaited;     /* writer: rendezvous.c */
    struct starting_node *starting;   /* writer: bootstrap.c */
    struct reporting_node *reporting; /* writer: stall.c */
    uint64_t *samples;                /* writer: straggler.c */
};

/* From the first generation on, or once a node has handed the topology back. */
struct global_placement {
    struct topology topology;
    uint16_t *ranks_by_node;
};

struct bootstrap {
    uint32_t generation;
    uint32_t reached; /* the nodes that are in the awaited phase */
    uint64_t fewest_replies, most_replies;
    uint64_t elapsed; /* in this phase, while the daemon ran */
};

struct group_waits {
    struct wait_clock clock;
    struct wait_report longest, expired;
    uint64_t expired_at;
};

struct location_search {
    uint64_t sequence, first_asked_at, ask_at;
    struct location slots[MOST_LOCATED];
};

struct stall {
    struct exchange_state exchange; /* the latest that a node has reported on */
    uint64_t watched, watched_since, stuck_since;
    uint64_t settled; /* every rank holds the replies up to this one */
};

struct straggler_search {
    uint64_t sample, asked_at;
    uint32_t answers;
    struct costly_layer costly; /* of this sample so far */
    uint16_t shares[SBN_MAX_RANKS];
    struct stragglers found;
};

struct published_status {
    struct group_status sent;
    uint64_t sent_at, arrivals;
};

struct global_group {
    struct global_group *prev, *next;
    char id[SBN_ID_MAX];
    char name[SBN_GROUP_NAME_SIZE];
    int size;
    bool is_probe;

    uint64_t deadline;                         /* writer: coordinator.c */
    uint64_t ticked_at;                        /* writer: coordinator.c */
    uint8_t incarnation[SBN_INCARNATION_SIZE]; /* writer: rendezvous.c */
    uint64_t topology_asked_at;                /* writer: rendezvous.c */
    struct global_lifecycle lifecycle;         /* writer: lifecycle.c */
    struct registry registry;                  /* writer: registry.c */
    struct global_placement placement;         /* writer: placement.c */
    struct bootstrap bootstrap;                /* writer: bootstrap.c */
    struct group_waits waits;                  /* writer: wait.c */
    struct location_search location;           /* writer: locate.c */
    struct stall stall;                        /* writer: stall.c */
    struct straggler_search straggler;         /* writer: straggler.c */
    struct published_status status;            /* writer: status.c */
    struct group_nodes nodes;
};

static inline bool is_bootstrapping(const struct global_group *group)
{
    return group->lifecycle.state > GLOBAL_RENDEZVOUS && group->lifecycle.state < GLOBAL_RUNNING;
}

static inline bool has_workers(const struct global_group *group)
{
    return is_bootstrapping(group) || group->lifecycle.state == GLOBAL_RUNNING;
}

static inline int rank_on_node(const struct global_group *group, uint32_t node, int index)
{
    return group->placement.ranks_by_node[group->nodes.placed[node].first + index];
}

/* NULL unless the node's first rank is registered. */
static inline struct peer *peer_of_node(const struct global_group *group, uint32_t node)
{
    return group->registry.ranks[rank_on_node(group, node, 0)].peer;
}

/* Makes the group of a registration. Returns NULL if memory runs out. */
struct global_group *global_group_create(struct global_group **list,
                                         const struct cluster_message *message, uint64_t now);
void global_group_free(struct global_group **list, struct global_group *group);

/* Replaces the arrays that have an entry for each node. If memory runs out, it keeps the old ones.
 */
bool global_group_make_nodes(struct global_group *group, uint32_t count);

/* Passes over those that have ended. */
struct global_group *global_group_find(struct global_group *list, const char *id,
                                       const uint8_t *incarnation);

const char *host_of_rank(const struct global_group *group, int rank);

/* Starts an error with "rank 3 (pid 4711 on node-a)". */
struct sbn_error blame_rank(const struct global_group *group, int rank);

struct cluster_message message_about(const struct global_group *group,
                                     enum cluster_message_type type);
void send_to_node(struct peer *node, const struct cluster_message *message);

/* Sends it once to each node that has a registered rank. */
void broadcast(const struct global_group *group, const struct cluster_message *message);

/* Numbers the nodes of the registered ranks in the order of their lowest ranks, in each peer's
 * `number`. Calls `visit`, which may be NULL, once for each. Returns how many there are. */
uint32_t visit_peers(const struct global_group *group,
                     void (*visit)(struct peer *, const struct cluster_message *),
                     const struct cluster_message *message);
