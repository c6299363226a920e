/* Uneven numbers of steps. Rank 1 is on the GPU, real or simulated, and the others on the host. */
#include "tests/cuda/gpu.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"

#include <signal.h>

enum { RANKS = 3, EPOCHS = 4 };

/* Each rank's steps. In one epoch rank 0 has no batch at all, and in one nobody has. */
static const int steps[EPOCHS][RANKS] = {{0, 4, 2}, {3, 1, 1}, {0, 0, 0}, {2, 2, 2}};

struct state {
    double saved[2];
    int64_t batches;
    float x[2], y[2], grad_y[2], grad_x[2], running_mean, running_var;
};

static void value_of(int step, int rank, float x[2])
{
    x[0] = (float)(step + 10 * rank);
    x[1] = x[0] + 1 + (float)rank;
}

/* Of plain batch norm, over the ranks that still have data. */
static void blend(int epoch, int step, double *running_mean, double *running_var, double *mean)
{
    double sum = 0, squares = 0, count = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        float x[2];
        value_of(step, rank, x);
        for (int i = 0; i < 2 && step < steps[epoch][rank]; i++) {
            sum += x[i];
            squares += x[i] * x[i];
            count++;
        }
    }
    *mean = sum / count;
    *running_mean += 0.1 * (*mean - *running_mean);
    *running_var += 0.1 * ((squares - sum * *mean) / (count - 1) - *running_var);
}

static void take_step(const struct rank *self, const syncbn_layer *layer, const syncbn_batch *batch,
                      struct state *state, int step)
{
    value_of(step, self->rank, state->x);
    syncbn_forward_args forward = {.x.data = state->x,
                                   .y.data = state->y,
                                   .saved = state->saved,
                                   .wants_backward = step == 0 && self->rank == 2};
    bool wanted;
    EXPECT_OK(syncbn_forward(self->group, layer, batch, &forward));
    EXPECT_OK(syncbn_backward_is_wanted(self->group, &wanted));
    EXPECT(wanted == (step == 0));
    if (wanted)
        EXPECT_OK(syncbn_backward(self->group, layer, batch,
                                  &(syncbn_backward_args){.x.data = state->x,
                                                          .grad_y.data = state->grad_y,
                                                          .saved = state->saved,
                                                          .grad_x.data = state->grad_x}));
    EXPECT_OK(syncbn_check(self->group));
}

static void train_unevenly(struct rank *self)
{
    struct state on_host, *state = &on_host;
    if (self->rank == 1)
        EXPECT_CUDA(cudaMallocHost((void **)&state, sizeof *state));
    *state = (struct state){.running_var = 1};
    syncbn_batch batch = {.dtype = SYNCBN_FLOAT32,
                          .dims = 2,
                          .sizes = {2, 1},
                          .device = self->rank == 1 ? SYNCBN_CUDA : SYNCBN_HOST};
    syncbn_layer layer = syncbn_layer_init("bn", 1);
    layer.running_dtype = SYNCBN_FLOAT32;
    layer.running_mean = &state->running_mean;
    layer.running_var = &state->running_var;
    layer.num_batches_tracked = &state->batches;

    double running_mean = 0, running_var = 1, mean;
    for (int epoch = 0, batches = 0; epoch < EPOCHS; epoch++) {
        const int *of = steps[epoch];
        for (int step = 0; step < of[0] || step < of[1] || step < of[2]; step++, batches++) {
            blend(epoch, step, &running_mean, &running_var, &mean);
            if (step >= of[self->rank])
                continue;
            if (step == 2 && self->rank == 1) {
                job_reach(self->job, 0);
                job_await(self->job, 1, 1);
            }
            take_step(self, &layer, &batch, state, step);
            EXPECT_NEAR(state->saved[0], mean, 1e-6);
        }
        EXPECT_OK(syncbn_sit_out(self->group, &layer, 1, batch.device));
        EXPECT_NEAR(state->running_mean, running_mean, 1e-5);
        EXPECT_NEAR(state->running_var, running_var, 1e-4);
        EXPECT(state->batches == batches);
    }
    self->job->numbers[self->rank] = state->running_mean + 1e3 * state->running_var;
    job_reach(self->job, 2);
    job_await(self->job, 2, RANKS);
    EXPECT(self->job->numbers[self->rank] == self->job->numbers[0]);
    if (self->rank == 1)
        EXPECT_CUDA(cudaFreeHost(state));
}

static void ranks_that_run_out_count_as_empty_and_catch_up_through_a_restart(void **state)
{
    struct job *job = job_create(RANKS, NULL);
    job_start(job, train_unevenly);
    job_await(job, 0, 1);
    EVENTUALLY(strcmp(json_text(daemon_group(), "waiting/operation"), "sit-out") == 0);
    daemon_stop(SIGKILL);
    daemon_restart();
    job_reach(job, 1);
    assert_true(job_finish(job));
}

JOB_TEST(bad_or_differing_layers_are_an_error, 2)
{
    syncbn_layer layer = syncbn_layer_init("bn", 1);
    EXPECT_ERROR(syncbn_sit_out(self->group, &layer, 1, SYNCBN_HOST), SYNCBN_ERR_ARGUMENT,
                 "running_dtype");
    EXPECT_OK(syncbn_sit_out(self->group, NULL, 0, SYNCBN_HOST));
    layer.running_mean = layer.running_var = &(float){0};
    layer.running_dtype = SYNCBN_FLOAT32;
    EXPECT_ERROR(syncbn_sit_out(self->group, &layer, self->rank, SYNCBN_HOST), SYNCBN_ERR_MISMATCH,
                 "catching up on 0 layers", "catching up on 1 layers");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(ranks_that_run_out_count_as_empty_and_catch_up_through_a_restart),
        DAEMON_TEST(bad_or_differing_layers_are_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
