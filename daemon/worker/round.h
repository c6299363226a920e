/* The exchange that a worker is gathering, and the verdict on it. No I/O: what the worker has seen
 * and the time go in, and a decision comes out. */
#pragma once

#include "daemon/common/board.h"

struct attendance {
    int pid;
    uint64_t timeout_ns;

    enum departure departure;
    bool gpu_timed_out;
    uint64_t rejected;
    /* These point into the rank's segment. */
    const struct sbn_error *abandonment; /* NULL unless the rank has given up */
    const struct sbn_error *rejection;

    bool out_of_turn; /* it posted a number other than this exchange's or the last */
    bool posted;
    uint64_t posted_at;
    struct sbn_header request; /* a copy, not yet checked */
};

struct round {
    uint64_t sequence;
    const char *host;
    int size;
    struct attendance ranks[SBN_MAX_NODE_RANKS];
};

enum verdict { VERDICT_WAIT, VERDICT_MERGE, VERDICT_FAIL };

struct judgement {
    enum verdict verdict;
    const struct sbn_header *request; /* what the exchange is about; NULL while nobody waits */
    uint64_t waiting_since;
    uint64_t judge_again_at; /* when the verdict may change with no news */
};

/* `failure` is written only for VERDICT_FAIL. */
struct judgement round_judge(const struct round *round, uint64_t now, struct sbn_error *failure);

/* Appends "rank 0 waited 10 s in ... for rank 1 (pid ...)". */
void round_describe_wait(const struct round *round, const struct sbn_header *request,
                         uint64_t waited_ns, struct sbn_error *sentence);
