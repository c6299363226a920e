#include "tests/bench/imitated_ranks.h"

static void *join(void *argument)
{
    EXPECT_OK(rank_join(argument));
    return NULL;
}

static void *ring(void *argument)
{
    EXPECT_OK(simple_reduce(((struct rank *)argument)->group, "this one rings"));
    return NULL;
}

static void on_each_rank(struct imitated_ranks *all, void *(*work)(void *rank))
{
    pthread_t threads[MOST_IMITATED];
    const int size = all->size;
    for (int rank = 0; rank < size; rank++)
        EXPECT(pthread_create(&threads[rank], NULL, work, &all->ranks[rank]) == 0);
    for (int rank = 0; rank < size; rank++)
        pthread_join(threads[rank], NULL);
}

void imitated_ranks_join(struct imitated_ranks *all, struct job *job, int imitated)
{
    *all = (struct imitated_ranks){.size = job->size, .imitated = imitated};
    for (int rank = 0; rank < all->size; rank++)
        all->ranks[rank] = (struct rank){job, rank, NULL};
    on_each_rank(all, join);
    for (int rank = 0; rank < imitated; rank++)
        all->imitations[rank] = imitation_begin(all->ranks[rank].group);
    on_each_rank(all, ring);
}

void imitated_ranks_leave(struct imitated_ranks *all)
{
    for (int rank = 0; rank < all->size; rank++)
        syncbn_leave(all->ranks[rank].group);
}

void imitated_ranks_write(struct imitated_ranks *all, const struct sbn_header *layer, bool in_words,
                          double level)
{
    for (int rank = 0; rank < all->imitated; rank++) {
        imitation_write(&all->imitations[rank], layer, in_words, level);
        imitation_flush(&all->imitations[rank]);
    }
}

void imitated_ranks_await(const struct imitated_ranks *all)
{
    for (int rank = 0; rank < all->imitated; rank++)
        imitation_await(&all->imitations[rank]);
}
