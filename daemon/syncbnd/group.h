/* This node's part of one run of a group.
 *
 *   forming   its ranks have no roster yet; a plan moves them to a group that has one
 *   starting  an epoch's worker is going through its phases
 *   running   the worker serves them
 *   paused    a worker, a daemon or a link was lost, and the next plan has not come
 *   ended     it stays on show until its ranks go
 *
 * The node offers its ranks to the coordinator, again on each new connection, and does as it is
 * told. It gives up by itself only when it cannot be told. No I/O but peer.h, worker.h,
 * connection.h and enrolment.h. */
#pragma once

#include "daemon/peers/directory.h"
#include "daemon/syncbnd/connection.h"
#include "daemon/syncbnd/history.h"
#include "daemon/syncbnd/meter.h"

enum group_state { GROUP_FORMING, GROUP_STARTING, GROUP_RUNNING, GROUP_PAUSED, GROUP_ENDED };

struct member {
    struct group *group;
    struct member *prev, *next;    /* in rank order */
    struct connection *connection; /* NULL once it has departed */
    int segment;                   /* owned, until then */
    int rank;
    pid_t pid;
    uid_t uid;
    uint8_t nonce[SBN_NONCE_SIZE];
    struct sbn_gpu_claim gpu;
    uint64_t timeout_ns;
    uint64_t join_by; /* SBN_NEVER once it has joined, through any daemon */

    bool admitted;            /* on this connection */
    enum departure departure; /* LEFT from when it asks to leave */
    uint64_t last_reply;      /* of a leaver */
    bool offered;             /* the coordinator has heard how it stands */
};

/* One epoch's worker. */
struct shift {
    struct worker *worker; /* NULL if there is none */
    uint32_t node;
    int ranks;
    uint64_t started_at;
    enum phase phase; /* that the coordinator has heard of */
    uint64_t resume_at, report_version;
    bool trouble_told;
    uint64_t pulse_at, ping;
    int missed_pulses;
};

struct group {
    struct server *server;
    struct group *prev, *next;
    char id[SBN_ID_MAX];
    char name[SBN_GROUP_NAME_SIZE];
    uint8_t roster[SBN_ROSTER_SIZE];
    int size;
    enum group_state state;
    uint64_t due_at;
    struct member *members;

    struct peer *coordinator;
    uint64_t offered_on; /* the serial of the connection that has its offers */
    struct view view;
    uint64_t viewed_at;
    struct directory directory;

    uint32_t epoch;
    struct shift shift;
    int doorbell;
    int crashes; /* in a row */
    uint64_t exchanges;
    bool has_run;
    struct meter meter;

    struct sbn_error notice; /* what its ranks were last told */
    uint64_t unwell_since, notice_logged_at;
    bool notice_is_logged, stall_is_logged;

    enum end_kind end_kind;
    struct sbn_error ending;
    bool owes_word; /* it ended here, and the coordinator does not know */

    /* For the history. */
    bool has_lost_a_rank;
    int first_lost;
    struct sbn_error refusal; /* the last, if no rank has moved on since */
    uid_t refused_user;
};

/* group.c */

/* Takes the segment if it succeeds. */
sbn_status member_join(struct connection *connection, const struct sbn_join *join, int segment,
                       uint64_t now, struct sbn_error *error);

/* The member is released once every rank holds that reply. */
void member_leave(struct member *member, uint64_t last_reply);

/* Its connection is closing. */
void member_depart(struct member *member);

void member_refuse(struct member *member, const struct sbn_error *why);
void member_move(struct member *member, struct group *to);

/* Finds the group, or makes it. Returns NULL if memory runs out. */
struct group *group_for(struct server *server, const char *id, const uint8_t *roster, int size);

const char *group_state_name(enum group_state state);

/* HOST_NAME_SIZE bytes. Without a directory it is this node's. */
const char *group_host_of(const struct group *group, int rank);

/* Whether ranks are waiting for others, as `view` says. */
bool group_waits(const struct group *group);

/* A rank, on any node, has gone without leaving. */
void group_note_loss(struct group *group, int rank);

struct dispatch group_dispatch(const struct group *group, enum dispatch_type type);
void group_send_trouble(const struct group *group, enum trouble_kind kind,
                        const struct sbn_error *why);
void group_end(struct group *group, enum end_kind kind, const struct sbn_error *why);

/* Ends it for all nodes. */
void group_give_up(struct group *group, const struct sbn_error *why);

void groups_read_meters(struct server *server);
bool groups_have_ranks(const struct server *server);
void groups_peer_changed(struct server *server, const struct peer *peer);

/* Acts on what has happened. Returns when to call it again at the latest. */
uint64_t groups_think(struct server *server, uint64_t now);

/* Forgets everything, and tells nobody. */
void groups_clear(struct server *server);

/* orders.c */
void groups_receive(struct server *server, const struct peer *from, const struct dispatch *dispatch,
                    uint64_t now);

/* notices.c */

/* Tells ranks and the log what holds the group up, and gives up when that has lasted too long. */
uint64_t notices_think(struct group *group, uint64_t now);

/* shift.c */
void shift_start(struct group *group, uint32_t node, uint64_t now);
void shift_advance(struct group *group, const struct dispatch *order);
void shift_watch(struct group *group, uint64_t sequence);
void shift_tell_departures(struct group *group);
uint64_t shift_think(struct group *group, uint64_t now);
void shift_stop(struct group *group);

/* Stops it, for the next epoch's. */
void shift_make_way(struct group *group, uint64_t now);

/* Completed on this node. */
uint64_t shift_exchanges(const struct group *group);
