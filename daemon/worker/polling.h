/* Whether a worker whose ranks are all on the host yields and looks again, or sleeps. No I/O, and
 * no clock. */
#pragma once

#include "proto/backoff.h"

/* What may come next, and where the worker waits for it. */
struct prospect {
    enum { AWAITS_FIRST_POST, AWAITS_OTHER_POSTS, AWAITS_NETWORK } awaits;
    bool from_a_gpu;    /* which cannot ring the doorbell */
    bool beside_a_rank; /* on the same core */
};

/* Start it from zeros. */
struct polling {
    struct sbn_backoff sharing;  /* someone computes on this core, if only a rank */
    struct sbn_backoff blocking; /* and keeps it while the ranks wait */
    uint64_t last_news, slept_at;
    bool has_yielded; /* since the news */
};

void polling_note_news(struct polling *polling, uint64_t now);

/* `needed_for` is how long the group has been waiting for the worker alone. */
void polling_note_yield(struct polling *polling, uint64_t length, uint64_t needed_for,
                        uint64_t now);

bool polling_goes_on(const struct polling *polling, struct prospect prospect, uint64_t now);

/* For when nothing would wake the worker. */
uint64_t polling_nap(uint64_t silence);
