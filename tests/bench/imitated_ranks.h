/* The ranks of a job, all in this process and on one thread. */
#pragma once

#include "tests/bench/imitation.h"
#include "tests/support/job.h"

enum { MOST_IMITATED = 8 };

struct imitated_ranks {
    int size, imitated; /* the last rank may be real */
    struct rank ranks[MOST_IMITATED];
    struct imitation imitations[MOST_IMITATED];
};

void imitated_ranks_join(struct imitated_ranks *all, struct job *job, int imitated);
void imitated_ranks_leave(struct imitated_ranks *all);

/* Each is that of imitation.h, for all imitated ranks. Writing flushes too. */
void imitated_ranks_write(struct imitated_ranks *all, const struct sbn_header *layer, bool in_words,
                          double level);
void imitated_ranks_await(const struct imitated_ranks *all);
