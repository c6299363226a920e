/* The backward pass in two halves, with other work on the stream between them. */
#include "proto/util/atomic.h"
#include "proto/util/clock.h"
#include "tests/cuda/hold.h"
#include "tests/cuda/pinned_layer.h"
#include "tests/support/unit.h"

#include <math.h>

static void expect_gradient(const struct rank *self)
{
    EXPECT_OK(syncbn_check(self->group));
    EXPECT(state_of_rank->grad_x[0] == (self->rank ? 0.09375 : -0.09375));
    state_of_rank->grad_x[0] = 0;
}

static void work_between_the_halves_does_not_wait_for_a_peer(struct rank *self)
{
    warm_up(self);
    job_await(self->job, READY, self->rank);
    EXPECT_OK(post_backward(self, NULL));
    if (self->rank == 0)
        EXPECT_CUDA(cudaStreamSynchronize(NULL));
    job_reach(self->job, READY);
    EXPECT_OK(syncbn_backward_wait(self->group));
    expect_gradient(self);
}

static void a_peer_does_not_wait_for_work_between_the_halves(struct rank *self)
{
    struct state *state = warm_up(self);
    EXPECT_OK(post_backward(self, NULL));
    if (self->rank == 0)
        EXPECT_CUDA(hold_stream(&state->release, 600 * SBN_SECOND, NULL));
    EXPECT_OK(syncbn_backward_wait(self->group));
    job_reach(self->job, READY);
    job_await(self->job, READY, 2);
    sbn_store_release(&state->release, 1);
    expect_gradient(self);
}

static void a_graph_replays_both_halves(struct rank *self)
{
    warm_up(self);
    cudaStream_t stream = self->rank == 0 ? create_stream() : NULL;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t step = NULL;
    if (self->rank == 0) {
        EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        EXPECT_OK(post_backward(self, stream));
        EXPECT_OK(syncbn_backward_wait(self->group));
        EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
        EXPECT_CUDA(cudaGraphInstantiateWithFlags(&step, graph, 0));
        EXPECT_CUDA(cudaGraphDestroy(graph));
    }
    for (int replay = 0; replay < 4; replay++) {
        EXPECT_OK(forward(self, stream));
        if (self->rank == 0)
            EXPECT_CUDA(cudaGraphLaunch(step, stream));
        else
            EXPECT_OK(pass(self, true, NULL));
        expect_gradient(self);
    }
    if (self->rank == 0)
        EXPECT_CUDA(cudaGraphExecDestroy(step));
}

static void a_capture_of_one_half_fails_the_group(struct rank *self)
{
    warm_up(self);
    if (self->rank == 1) {
        EXPECT_ERROR(pass(self, true, NULL), SYNCBN_ERR_PEER, "capture both or neither");
        return;
    }
    cudaStream_t stream = create_stream();
    cudaGraph_t graph = NULL;
    EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_OK(post_backward(self, stream));
    EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
    EXPECT_CUDA(cudaGraphDestroy(graph));
    EXPECT_ERROR(syncbn_backward_wait(self->group), SYNCBN_ERR_STATE, "capture both or neither");
}

static void both_halves_in_a_broken_group_write_nan(struct rank *self)
{
    struct state *state = warm_up(self);
    if (self->rank == 1)
        return;
    syncbn_abort(self->group, "on purpose");
    EXPECT_OK(post_backward(self, NULL));
    EXPECT_ERROR(syncbn_backward_wait(self->group), SYNCBN_ERR_ABORTED, "on purpose");
    EXPECT_CUDA(cudaDeviceSynchronize());
    EXPECT(isnan(state->grad_x[0]));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENARIO(work_between_the_halves_does_not_wait_for_a_peer, 1, 0),
        SCENARIO(a_peer_does_not_wait_for_work_between_the_halves, 1, 0),
        SCENARIO(a_graph_replays_both_halves, 1, 0),
        SCENARIO(a_capture_of_one_half_fails_the_group, 1, 0),
        SCENARIO(both_halves_in_a_broken_group_write_nan, 1, 0),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
