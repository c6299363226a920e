/* One exchange of a whole group, and the verdict on it. No I/O: what the nodes have reported and
 * the time go in, and a decision comes out. */
#pragma once

#include "daemon/common/epoch.h"

struct entrant {
    int pid;
    const char *host;
    uint64_t timeout_ns;
    const struct sbn_error *abandonment, *rejection; /* its node's */
};

struct round {
    uint64_t sequence;
    int size;
    struct entrant *who;
    struct attendance *ranks;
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
