#include "tests/cuda/pinned_layer.h"

#include "tests/support/unit.h"

struct state *state_of_rank;
syncbn_device device_of_rank;

void set_level(double level)
{
    for (int c = 0; c < CHANNELS; c++)
        state_of_rank->x[c] = level;
}

struct state *enter(const struct rank *self, bool on_gpu)
{
    device_of_rank = on_gpu ? SYNCBN_CUDA : SYNCBN_HOST;
    if (on_gpu)
        EXPECT_CUDA(cudaMallocHost((void **)&state_of_rank, sizeof *state_of_rank));
    else
        state_of_rank = allocate(1, sizeof *state_of_rank);
    *state_of_rank = (struct state){.grad_y = {self->rank}};
    set_level(self->rank ? 4 : 0);
    return state_of_rank;
}

static syncbn_status call(const struct rank *self, bool backward, bool only_posts,
                          cudaStream_t stream)
{
    struct state *state = state_of_rank;
    syncbn_layer layer = syncbn_layer_init("bn", CHANNELS);
    layer.eps = 12;
    layer.momentum = SYNCBN_CUMULATIVE;
    layer.running_mean = state->running_mean;
    layer.running_var = state->running_var;
    layer.num_batches_tracked = &state->batches;
    syncbn_batch batch = {.dtype = SYNCBN_FLOAT64,
                          .dims = 2,
                          .sizes = {1, CHANNELS},
                          .device = device_of_rank,
                          .stream = stream};
    if (!backward)
        return syncbn_forward(
            self->group, &layer, &batch,
            &(syncbn_forward_args){.x.data = state->x, .y.data = state->y, .saved = state->saved});
    const syncbn_backward_args args = {.x.data = state->x,
                                       .grad_y.data = state->grad_y,
                                       .saved = state->saved,
                                       .grad_x.data = state->grad_x};
    return only_posts ? syncbn_backward_post(self->group, &layer, &batch, &args, NULL)
                      : syncbn_backward(self->group, &layer, &batch, &args);
}

syncbn_status pass(const struct rank *self, bool backward, cudaStream_t stream)
{
    return call(self, backward, false, stream);
}

syncbn_status post_backward(const struct rank *self, cudaStream_t stream)
{
    return call(self, true, true, stream);
}

syncbn_status forward(const struct rank *self, cudaStream_t stream)
{
    return pass(self, false, stream);
}

struct state *warm_up(const struct rank *self)
{
    struct state *state = enter(self, self->rank == 0);
    /* Loading the kernels must not eat into a short timeout. */
    if (self->rank == 0)
        EXPECT_OK(syncbn_prepare_cuda(self->group));
    job_reach(self->job, PREPARED);
    job_await(self->job, PREPARED, 2);
    EXPECT_OK(forward(self, NULL));
    EXPECT_OK(syncbn_check(self->group));
    return state;
}

void expect_done(const struct rank *self, int64_t batches)
{
    EXPECT_OK(syncbn_check(self->group));
    EXPECT(state_of_rank->batches == batches &&
           state_of_rank->y[CHANNELS - 1] == (self->rank ? 0.5 : -0.5));
    EXPECT_NEAR(state_of_rank->running_mean[0], 2, 1e-12);
}

/* Starting CUDA may take longer than a short timeout, so that is done before the join. */
static void enter_scenario(struct rank *self)
{
    const struct scenario *scenario = self->job->argument;
    if (self->rank == 0)
        EXPECT_CUDA(cudaDeviceSynchronize());
    job_reach(self->job, STARTED);
    job_await(self->job, STARTED, 2);
    EXPECT_OK(rank_join(self));
    scenario->main(self);
}

void run_scenario(void **state)
{
    const struct scenario *scenario = *state;
    if (count_gpus() < scenario->gpus)
        SKIP("it needs more GPUs");
    struct job *job = job_create(2, scenario);
    if (scenario->timeout > 0)
        job->timeout = scenario->timeout;
    for (int rank = 0; rank < 2; rank++)
        job_start_unjoined(job, rank, enter_scenario);
    assert_true(job_finish(job));
}
