/* Dispatches: the messages between a node and the coordinator of one of its groups.
 *
 * A later release may add fields at a dispatch's end, and new types. Both are ignored here. */
#pragma once

#include "daemon/common/epoch.h"
#include "daemon/common/figures.h"
#include "daemon/common/wording.h"
#include "daemon/peers/wire.h"
#include "proto/id.h"

enum { DISPATCH_MAX = SBN_DIRECTORY_MAX + 65536 };

/* Append only: the position is the code. */
enum dispatch_type {
    /* To the coordinator. */
    DISPATCH_SEAT = 1,  /* a rank is here, or has gone */
    DISPATCH_REACHED,   /* the node's worker has reached a phase */
    DISPATCH_REPORT,    /* its side of an exchange */
    DISPATCH_TROUBLE,   /* the epoch cannot go on */
    DISPATCH_DIRECTORY, /* as stored in its segments */
    /* To a node. */
    DISPATCH_REFUSE,  /* one rank, which has no roster yet, is turned away */
    DISPATCH_PLAN,    /* start a worker for a new epoch */
    DISPATCH_ADVANCE, /* have it reach a phase */
    DISPATCH_RUN,     /* all are connected: admit the ranks */
    DISPATCH_WATCH,   /* report on exchanges up to this one */
    DISPATCH_VIEW,    /* how the whole group stands */
    DISPATCH_END,
    DISPATCH_WHICH_DIRECTORY,
    DISPATCH_WHICH_TALLY,
    DISPATCH_PACE, /* what the tallies come to */
    /* To the coordinator. */
    DISPATCH_TALLY,
    DISPATCH_UNKNOWN,
};

enum trouble_kind {
    TROUBLE_CRASH,     /* the worker died or was replaced */
    TROUBLE_TRANSPORT, /* it lost a neighbour, or could not connect */
    TROUBLE_FATAL,     /* the node has ended the group */
};

enum end_kind {
    END_OVER,   /* every rank has gone */
    END_SPENT,  /* a rank has left, so this matters only if another goes on */
    END_BROKEN, /* it cannot go on, but ranks that hold their last reply have succeeded */
    END_FAILED, /* an exchange has failed, for every rank */
};

struct seat_news {
    uint32_t size, rank, pid;
    uint8_t nonce[SBN_NONCE_SIZE];
    uint8_t departure;
    uint64_t timeout_ns, time_left_ns; /* as in its join */
};

struct view {
    uint64_t settled; /* every rank holds the replies up to this one */
    uint8_t waits;    /* `awaited` has held others up for `waited_ns` */
    uint64_t waited_ns;
    struct sbn_header request; /* what in; with no operation, to join */
    struct rank_set awaited, left, died, silent;
    struct sbn_error notice; /* what is wrong with a node or a link, for `unwell_ns` so far */
    uint64_t unwell_ns;
    struct sbn_error stall, last_refusal;
};

/* A share is the part of its time that a rank has lately spent waiting for replies. */
enum { WHOLE_SHARE = 10000, MOST_SHARES = 1024 };

struct tally {
    uint64_t round; /* 0 if nobody asked, and then it has only `non_finite` */
    uint32_t count;
    uint16_t shares[SBN_MAX_NODE_RANKS];
    struct costly_layer costly;
    struct non_finite non_finite[DIRECTIONS];
};

struct pace {
    uint32_t typical;        /* the median share */
    uint32_t last, last_pid; /* the rank with the least */
    uint32_t cost;           /* by how much that is less; 0 if it is too little to tell of */
    struct rank_set late;    /* those that cost at least half as much */
    struct sbn_header costly;
    struct non_finite non_finite[DIRECTIONS];
    uint32_t count; /* 0 for a group of more than MOST_SHARES */
    uint16_t shares[MOST_SHARES];
};

/* What the pointers in a decoded dispatch lead to. */
struct dispatch_room {
    char id[SBN_ID_MAX];
    struct sbn_error error;
    struct card card;
    struct report report;
    struct view view;
    struct tally tally;
    struct pace pace;
    struct contact contacts[MAX_CONTACTS];
};

struct dispatch {
    enum dispatch_type type;
    const char *id;
    uint8_t roster[SBN_ROSTER_SIZE]; /* zeros for ranks that have none yet */
    uint32_t epoch;
    uint32_t node; /* that it is from or for, in that epoch */
    union {
        struct seat_news seat;
        struct {
            uint8_t phase;
            /* With PHASE_OPEN. */
            uint64_t fewest_replies, most_replies;
            const struct card *card;
        } reached;
        /* Clocks differ, so in it `posted_at` is the time since the post. */
        const struct report *report;
        struct {
            uint8_t kind;
            const struct sbn_error *why;
        } trouble;
        struct span directory;
        struct {
            uint8_t nonce[SBN_NONCE_SIZE];
            const struct sbn_error *why;
        } refuse;
        struct {
            uint32_t size;
            struct span directory;
            struct span nonces; /* of the node's ranks, in order */
        } plan;
        struct {
            uint8_t phase;
            /* With PHASE_ADMITTING. */
            uint64_t resume_at;
            uint8_t replays;
            uint32_t contact_count;
            const struct contact *contacts[MAX_CONTACTS];
        } advance;
        uint64_t watch;
        const struct view *view;
        uint64_t round;
        const struct tally *tally;
        const struct pace *pace;
        struct {
            uint8_t kind;
            const struct sbn_error *why;
        } end;
    };
};

/* `bytes` has room for DISPATCH_MAX. Returns the size, or 0 if a field is out of range. */
size_t dispatch_encode(const struct dispatch *dispatch, uint8_t *bytes);

/* Every count, index and code in the result is in range, as far as the dispatch itself can show.
 * Its spans point into `bytes`. */
bool dispatch_decode(struct dispatch *dispatch, struct dispatch_room *room, const uint8_t *bytes,
                     size_t size);

static inline bool has_roster(const uint8_t roster[SBN_ROSTER_SIZE])
{
    return memcmp(roster, (const uint8_t[SBN_ROSTER_SIZE]){0}, SBN_ROSTER_SIZE) != 0;
}
