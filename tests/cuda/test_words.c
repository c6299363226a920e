/* The GPU's side of the exchange in words. Some tests write part of a reply by hand, as a worker
 * would that then died. */
#include "client/group.h"
#include "proto/util/atomic.h"
#include "proto/words.h"
#include "tests/cuda/pinned_layer.h"
#include "tests/support/process.h"
#include "tests/support/trial.h"
#include "tests/support/unit.h"

/* Long enough for a kernel that was going to go on. */
#define A_MOMENT 0.2

static const struct device *enter_device(const struct rank *self)
{
    const struct device *device = self->rank == 0 ? &cuda_device : &host_device;
    /* The first exchange waits on the host. */
    trial_check(self->group, device, &(struct trial){.channels = 1, .images = {2, 2}});
    return device;
}

/* Each slot is used by a wide layer, then by narrow ones, and by a wide one again. */
static void no_word_outlasts_its_exchange(struct rank *self)
{
    static const int channels[] = {70, 3, 9, 300, 1, 33, 8};
    const struct device *device = enter_device(self);
    for (uint32_t seed = 0; seed < 60; seed++)
        trial_check(self->group, device,
                    &(struct trial){.seed = seed,
                                    .dtype = SYNCBN_FLOAT32 + seed / 2 % 4,
                                    .layout = seed % 2,
                                    .channels = channels[seed % COUNT_OF(channels)],
                                    .dims = 3,
                                    .images = {seed % 5, 2},
                                    .spatial = {seed % 3 ? 8 : 264}});
    for (int exchange = 0; exchange < 2; exchange++)
        EXPECT_OK(simple_reduce(self->group, "on the host"));
    const struct sbn_word_slot *slots = self->group->segment->words.slots;
    for (int slot = 0; slot < SBN_WORD_SLOTS; slot++)
        for (int word = 0; word < COUNT_OF(slots->request); word++)
            EXPECT(slots[slot].request[word] == 0 && slots[slot].reply[word] == 0);
}

/* A few values are one step above the rest, so the mean is up to 10^5 deviations from 0. */
static double nearly_constant(const struct sample *sample)
{
    const double step = *(const double *)sample->argument;
    const double level = (sample->channel % 2 ? 1000 : -1016) * (1 << sample->channel % 5);
    return level +
           (sample->index % (2 + 97 * sample->channel) == 0) * step * (1 << sample->channel % 5);
}

static void one_word_holds_a_16_bit_mean_far_from_zero(struct rank *self)
{
    const struct device *device = enter_device(self);
    for (syncbn_dtype dtype = SYNCBN_FLOAT16; dtype <= SYNCBN_BFLOAT16; dtype++)
        trial_check(self->group, device,
                    &(struct trial){.dtype = dtype,
                                    .channels = 24,
                                    .images = {2500, 3},
                                    .x = nearly_constant,
                                    .argument = &(double){dtype == SYNCBN_FLOAT16 ? 0.5 : 4}});
}

static void a_nan_of_all_ones_is_answered_and_traced(struct rank *self)
{
    struct state *state = warm_up(self);
    if (self->rank == 0)
        memset(&state->x[2], 0xff, sizeof(double));
    EXPECT_OK(forward(self, NULL));
    EXPECT_OK(syncbn_check(self->group));
    EXPECT(isnan(state->y[2]) && state->y[3] == (self->rank ? 0.5 : -0.5));
    EVENTUALLY(json_number(daemon_group(), "non_finite/0/channel") == 2);
    EXPECT(json_number(daemon_group(), "non_finite/0/rank") == 0);
    EXPECT_OK(simple_reduce(self->group, "both have looked"));
}

/* Returns the slot of an exchange that waits for rank 1, and whose y is 0 so far. */
static struct sbn_word_slot *post_alone(const struct rank *self)
{
    struct sbn_word_slot *slot = &self->group->segment->words.slots[1];
    memset(state_of_rank->y, 0, sizeof state_of_rank->y);
    EXPECT_OK(forward(self, NULL));
    for (int word = 0; word < 2 * CHANNELS; word++)
        EVENTUALLY(sbn_load_seq_cst(&slot->request[word]));
    return slot;
}

/* Each channel's mean is its word 0, and its variance word 1. */
static void reply_by_hand(struct sbn_word_slot *slot, int word)
{
    for (int c = 0; c < CHANNELS; c++)
        sbn_store_release(&slot->reply[2 * c + word], sbn_encode_double(word ? 4 : 2));
}

static bool has_y(double wanted)
{
    const volatile double *y = state_of_rank->y;
    return y[0] == wanted && y[CHANNELS - 1] == wanted;
}

static void half_a_reply_is_waited_for_and_written_again(struct rank *self)
{
    warm_up(self);
    if (self->rank == 0) {
        reply_by_hand(post_alone(self), 0);
        sleep_seconds(A_MOMENT);
        EXPECT(has_y(0));
        job_reach(self->job, READY);
    } else {
        job_await(self->job, READY, 1);
        EXPECT_OK(forward(self, NULL));
    }
    expect_done(self, 2);
}

static void a_reply_that_is_never_published_leaves_the_running_statistics_alone(struct rank *self)
{
    struct state *state = warm_up(self);
    if (self->rank == 1) {
        job_await(self->job, DONE, 1);
        return;
    }
    struct sbn_word_slot *slot = post_alone(self);
    reply_by_hand(slot, 0);
    reply_by_hand(slot, 1);
    sbn_store_release(&slot->count, sbn_encode_count(2));
    sleep_seconds(A_MOMENT);
    EXPECT(cudaStreamQuery(NULL) == cudaErrorNotReady);
    syncbn_abort(self->group, "enough");
    EXPECT_ERROR(syncbn_check(self->group), SYNCBN_ERR_ABORTED, "enough");
    EXPECT_ERROR(syncbn_peek_results(self->group), SYNCBN_ERR_ABORTED, "enough");
    EXPECT(state->batches == 1 && state->running_var[0] == 8);
    job_reach(self->job, DONE);
}

/* A late peer, or a new worker, may still merge the request. */
static void a_broken_rank_leaves_its_last_request_alone(struct rank *self)
{
    warm_up(self);
    if (self->rank == 1) {
        job_await(self->job, DONE, 1);
        return;
    }
    const struct sbn_word_slot *slot = post_alone(self);
    syncbn_abort(self->group, "enough");
    EXPECT_ERROR(syncbn_check(self->group), SYNCBN_ERR_ABORTED, "enough");
    set_level(100);
    for (int call = 0; call < SBN_WORD_SLOTS; call++)
        EXPECT_ERROR(forward(self, NULL), SYNCBN_ERR_ABORTED, "enough");
    EXPECT_CUDA(cudaDeviceSynchronize());
    EXPECT(isnan(state_of_rank->y[0]) && sbn_decode_double(slot->request[0]) == 0);
    EXPECT(self->group->segment->rank.posted == 2);
    job_reach(self->job, DONE);
}

static void an_unknown_exchange_is_refused(struct rank *self)
{
    if (self->rank == 1)
        return;
    setenv("SYNCBN_CUDA_EXCHANGE", "word", 1);
    EXPECT_ERROR(syncbn_prepare_cuda(self->group), SYNCBN_ERR_ARGUMENT,
                 "SYNCBN_CUDA_EXCHANGE is \"word\"", "fenced or words");
}

int main(void)
{
    setenv("SYNCBN_CUDA_EXCHANGE", "words", 1);
    const struct CMUnitTest tests[] = {
        SCENARIO(no_word_outlasts_its_exchange, 1, 0),
        SCENARIO(one_word_holds_a_16_bit_mean_far_from_zero, 1, 0),
        SCENARIO(a_nan_of_all_ones_is_answered_and_traced, 1, 0),
        SCENARIO(half_a_reply_is_waited_for_and_written_again, 1, 0),
        SCENARIO(a_reply_that_is_never_published_leaves_the_running_statistics_alone, 1, 0),
        SCENARIO(a_broken_rank_leaves_its_last_request_alone, 1, 0),
        SCENARIO(an_unknown_exchange_is_refused, 1, 0),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
