/* One run of a group, as its coordinator knows it.
 *
 *   gathering    ranks are missing, or it pauses before the next epoch
 *   setting up   an epoch's workers go through their phases
 *   running      they exchange
 *   ended        kept a while, for ranks that were away
 *
 * Any loss leads back to gathering. An id may have several runs at once: those with a roster, and
 * one that gathers the ranks that have none. */
#pragma once

#include "daemon/coordinator/coordinator.h"
#include "daemon/coordinator/round.h"
#include "daemon/peers/directory.h"

enum assembly_state { GATHERING, SETTING_UP, RUNNING, ENDED };

struct seat {
    struct peer *peer; /* NULL while nobody offers it */
    bool known;        /* it has been offered, and the fields below are set */
    bool enrolled;     /* its node holds it under the roster */
    bool was_silent;   /* when its node was lost */
    uint8_t departure;
    uint8_t nonce[SBN_NONCE_SIZE];
    int pid;
    uint64_t timeout_ns, join_by;
    uint16_t share;
};

/* A node, by its number in the directory. */
struct site {
    int first, count; /* its ranks, in `ranks_by_node` */

    /* While its ranks are missing. */
    struct peer *probe;
    uint64_t back_since; /* of its daemon */

    /* In this epoch. */
    enum phase phase;
    uint64_t sequence; /* of its last report, or 0 */
    uint64_t tallied;  /* the last round that it answered */
    struct sbn_error rejection, abandonment;
    struct contact contact;
};

struct pacing {
    uint64_t round, asked_at;
    uint32_t answers;
    struct costly_layer costly; /* of this round so far */
    struct pace pace;
};

struct assembly {
    struct coordinator *coordinator;
    struct assembly *prev, *next;
    char id[SBN_ID_MAX];
    char name[SBN_GROUP_NAME_SIZE];
    uint8_t roster[SBN_ROSTER_SIZE];
    enum assembly_state state;
    uint64_t since;  /* of the state, or the phase */
    uint64_t due_at; /* for thinking */
    uint64_t thought_at;

    int size, offered, departed;
    struct seat *seats;
    struct sbn_error last_refusal; /* often the reason why it does not form */
    bool has_run;

    /* From the first plan on, or once a node has handed the directory back. */
    struct directory directory;
    struct site *sites;
    uint16_t *ranks_by_node;
    uint64_t directory_asked_at;

    uint32_t epoch;
    enum phase phase;
    uint32_t sites_in_phase;
    uint64_t fewest_replies, most_replies;
    uint64_t plan_at;

    struct sbn_error setback; /* why the last epoch ended, until the next runs */
    bool setback_is_notice;
    uint64_t unwell_since;
    int attempts;  /* epochs since one ran */
    int fruitless; /* failures of the transport since an exchange, with no other cause in sight */

    /* The inquiry into the latest exchange that a node is concerned about. */
    struct round round;
    uint64_t watched, watched_since, settled, stuck_since;

    struct pacing pacing;

    struct view shown; /* what the nodes were last told */
    uint64_t shown_at;
    bool must_show;

    enum end_kind end_kind;
    struct sbn_error ending;
};

/* assembly.c */

/* Returns NULL if memory runs out. */
struct assembly *assembly_create(struct coordinator *coordinator, const struct dispatch *seat,
                                 uint64_t now);
void assembly_free(struct assembly *assembly);

struct dispatch assembly_dispatch(const struct assembly *assembly, enum dispatch_type type);

/* Once to each node that offers a seat. */
void assembly_broadcast(struct assembly *assembly, const struct dispatch *dispatch);

const char *assembly_host_of(const struct assembly *assembly, int rank);
void assembly_append_rank(const struct assembly *assembly, int rank, struct sbn_error *sentence);

/* Takes the directory, and makes sites for it. Returns false if memory runs out. */
bool assembly_adopt(struct assembly *assembly, struct directory *directory);

/* NULL unless the node offers its first rank. */
struct peer *site_peer(const struct assembly *assembly, uint32_t node);

void assembly_release_probes(struct assembly *assembly);

/* Ends the epoch, if there is one, for a new one to follow. */
void assembly_set_back(struct assembly *assembly, const struct sbn_error *why, uint64_t now);

void assembly_end(struct assembly *assembly, enum end_kind kind, const struct sbn_error *why,
                  uint64_t now);
void assembly_end_for_memory(struct assembly *assembly, uint64_t now);

/* Tells a seat's node that the assembly has ended. */
void assembly_turn_away(const struct assembly *assembly, struct peer *node, const uint8_t *nonce,
                        bool enrolled);
void refuse_seat(struct peer *node, const char *id, const uint8_t *nonce,
                 const struct sbn_error *why);

/* Each `think` returns when it has more to do with no news, or SBN_NEVER. */

/* seating.c */
void seating_receive(struct coordinator *coordinator, struct peer *from,
                     const struct dispatch *dispatch, uint64_t now);
void seating_lose_peer(struct assembly *assembly, const struct peer *peer, uint64_t now);

/* gathering.c */
uint64_t gathering_think(struct assembly *assembly, uint64_t now);
uint64_t gathering_check_join_times(struct assembly *assembly, uint64_t now);
void gathering_append_absent(const struct assembly *assembly, struct sbn_error *sentence);

/* planning.c */
void planning_begin(struct assembly *assembly, uint64_t now);
void planning_receive(struct assembly *assembly, const struct dispatch *reached, uint64_t now);
uint64_t planning_think(struct assembly *assembly, uint64_t now);

/* `why` is a failure of the transport, which a new epoch may cure. */
void planning_retry(struct assembly *assembly, const struct sbn_error *why, uint64_t now);

/* inquiry.c */
void inquiry_receive(struct assembly *assembly, const struct dispatch *dispatch, uint64_t now);

/* Adds the wait, if there is one, to `view`. */
uint64_t inquiry_think(struct assembly *assembly, struct view *view, uint64_t now);

/* pacing.c */
void pacing_receive(struct assembly *assembly, const struct dispatch *dispatch);
uint64_t pacing_think(struct assembly *assembly, uint64_t now);

/* view.c */

/* Starts a view with the state of the seats and the nodes. */
uint64_t view_begin(struct assembly *assembly, struct view *view, uint64_t now);
uint64_t view_publish(struct assembly *assembly, const struct view *view, uint64_t now);
