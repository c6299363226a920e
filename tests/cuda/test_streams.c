/* The exchange inside a stream: no waiting on the host, graphs, and failures. */
#include "proto/util/atomic.h"
#include "proto/util/clock.h"
#include "tests/cuda/hold.h"
#include "tests/cuda/pinned_layer.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static void expect_nan_and_no_update(void)
{
    EXPECT_CUDA(cudaDeviceSynchronize());
    for (int c = 0; c < CHANNELS; c++)
        EXPECT(isnan(state_of_rank->y[c]) && state_of_rank->running_mean[c] == 2 &&
               state_of_rank->running_var[c] == 8);
    EXPECT(state_of_rank->batches == 1);
    memset(state_of_rank->y, 0, sizeof state_of_rank->y);
}

static void expect_mode(int rank, const char *mode)
{
    EXPECT(strcmp(json_text(daemon_group(), TEXT("ranks/%d/mode", rank)), mode) == 0);
}

/* Rank 1 stays, and does nothing, until rank 0 is done. */
static bool only_watches(const struct rank *self)
{
    if (self->rank == 1)
        job_await(self->job, DONE, 1);
    return self->rank == 1;
}

static void the_host_does_not_wait(struct rank *self)
{
    struct state *state = warm_up(self);
    cudaStream_t stream = self->rank == 0 ? create_stream() : NULL;
    if (self->rank == 1)
        job_await(self->job, READY, 1);
    for (int step = 0; step < 10; step++) {
        EXPECT_OK(forward(self, stream));
        EXPECT_OK(pass(self, true, stream));
    }
    if (self->rank == 0) {
        /* All twenty are enqueued, and the peer has not begun. */
        EXPECT(cudaStreamQuery(stream) == cudaErrorNotReady && state->batches == 1);
        expect_mode(0, "gpu-polls");
        expect_mode(1, "host");
        job_reach(self->job, READY);
    }
    expect_done(self, 11);
    EXPECT(state->grad_x[0] == (self->rank ? 0.09375 : -0.09375) && state->grad_x[1] == 0);
}

static void a_thousand_exchanges_behind_a_long_kernel_complete(struct rank *self)
{
    struct state *state = warm_up(self);
    if (self->rank == 0)
        EXPECT_CUDA(hold_stream(&state->release, SBN_SECOND, NULL));
    for (int step = 0; step < 1000; step++)
        EXPECT_OK(forward(self, NULL));
    expect_done(self, 1001);
}

/* The GPU posts last, when the worker would long have been asleep, and nobody rings. */
static void a_late_gpu_finds_the_worker_awake(struct rank *self)
{
    struct state *state = warm_up(self);
    for (int step = 0; step < 3; step++) {
        if (self->rank == 0)
            EXPECT_CUDA(hold_stream(&state->release, 100 * SBN_MILLISECOND, NULL));
        EXPECT_OK(forward(self, NULL));
        expect_done(self, 2 + step);
        sleep_seconds(0.05);
    }
}

static void a_change_of_stream_keeps_the_order(struct rank *self)
{
    struct state *state = warm_up(self);
    cudaStream_t first = NULL, second = NULL;
    if (self->rank == 0) {
        first = create_stream();
        second = create_stream();
        EXPECT_CUDA(hold_stream(&state->release, 200 * SBN_MILLISECOND, first));
    }
    /* If backward overtook forward, the ranks would disagree. */
    EXPECT_OK(forward(self, first));
    if (self->rank == 0)
        EXPECT_CUDA(cudaStreamDestroy(first));
    EXPECT_OK(pass(self, true, second));
    EXPECT_OK(forward(self, NULL));
    expect_done(self, 3);
}

static void host_exchanges_bad_calls_and_leaving_wait_for_the_stream(struct rank *self)
{
    struct state *state = warm_up(self);
    for (int step = 0; step < 3; step++) {
        if (self->rank == 0)
            EXPECT_CUDA(hold_stream(&state->release, 100 * SBN_MILLISECOND, NULL));
        EXPECT_OK(forward(self, NULL));
        if (step == 0)
            EXPECT_OK(simple_reduce(self->group, "from the host"));
        if (step == 1)
            EXPECT_ERROR(simple_reduce(self->group, NULL), SYNCBN_ERR_ARGUMENT, "name is NULL");
    }
    syncbn_leave(self->group);
    self->group = NULL;
    EXPECT(state->batches == 4);
}

static bool shares_the_gpu;

/* Forward and backward. With `side`, backward is on a second stream of the same capture. */
static cudaGraphExec_t capture_step(const struct rank *self, cudaStream_t stream, cudaStream_t side)
{
    cudaGraph_t graph = NULL;
    cudaGraphExec_t step = NULL;
    cudaEvent_t event = NULL;
    size_t nodes = 0;
    EXPECT_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_CUDA(cudaEventRecord(event, stream));
    EXPECT_CUDA(cudaStreamWaitEvent(side, event, 0));
    EXPECT_OK(forward(self, stream));
    EXPECT_OK(pass(self, true, side));
    EXPECT_CUDA(cudaEventRecord(event, side));
    EXPECT_CUDA(cudaStreamWaitEvent(stream, event, 0));
    EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
    EXPECT_CUDA(cudaGraphGetNodes(graph, NULL, &nodes));
    /* One or two launches each way, and a node that records an event. */
    EXPECT(nodes == (uses_words() && !shares_the_gpu ? 3 : 5));
    EXPECT_CUDA(cudaGraphInstantiateWithFlags(&step, graph, 0));
    EXPECT_CUDA(cudaGraphDestroy(graph));
    EXPECT_CUDA(cudaEventDestroy(event));
    return step;
}

static void a_graph_replays_with_new_data(struct rank *self)
{
    struct state *state = enter(self, self->rank == 0);
    cudaStream_t stream = NULL;
    cudaGraphExec_t step = NULL;
    if (self->rank == 0) {
        stream = create_stream();
        EXPECT_OK(syncbn_prepare_cuda(self->group));
        step = capture_step(self, stream, create_stream());
    }
    for (int replay = 0; replay < 12; replay++) {
        set_level(replay + 4 * self->rank);
        sleep_seconds(replay % 4 == 1 && self->rank == 0 ? 0.1 : 0);
        if (self->rank == 0 && replay != 5) {
            EXPECT_CUDA(cudaGraphLaunch(step, stream));
        } else {
            EXPECT_OK(forward(self, stream));
            EXPECT_OK(pass(self, true, stream));
        }
        if (replay % 3 == 0)
            EXPECT_OK(simple_reduce(self->group, "between replays"));
        EXPECT_OK(syncbn_check(self->group));
        EXPECT(state->saved[0] == replay + 2 && state->batches == replay + 1);
        EXPECT(state->grad_x[0] == (self->rank ? 0.09375 : -0.09375));
    }
    if (self->rank == 0)
        EXPECT_CUDA(cudaGraphExecDestroy(step));
}

static void a_capture_cannot_hold_the_set_up(struct rank *self)
{
    enter(self, true);
    cudaStream_t stream = create_stream();
    cudaGraph_t graph = NULL;
    EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_ERROR(forward(self, stream), SYNCBN_ERR_STATE, "one training step",
                 "syncbn_prepare_cuda");
    EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
    EXPECT_CUDA(cudaGraphDestroy(graph));
    EXPECT_OK(forward(self, stream));
    expect_done(self, 1);
}

static void ranks_that_share_a_gpu_wait_on_the_host_except_in_a_graph(struct rank *self)
{
    enter(self, true);
    cudaStream_t stream = create_stream();
    for (int step = 0; step < 3; step++)
        EXPECT_OK(forward(self, stream));
    expect_done(self, 3);
    expect_mode(self->rank, "gpu-host-waits");
    shares_the_gpu = true;

    cudaGraphExec_t step = capture_step(self, stream, stream);
    for (int replay = 0; replay < 3; replay++)
        EXPECT_CUDA(cudaGraphLaunch(step, stream));
    expect_done(self, 6);
    EXPECT_CUDA(cudaGraphExecDestroy(step));
}

static void expect_nan_from_now_on(const struct rank *self, syncbn_status status, const char *cause)
{
    EXPECT_ERROR(syncbn_check(self->group), status, cause);
    EXPECT_ERROR(syncbn_peek_results(self->group), status, cause);
    expect_nan_and_no_update();
    EXPECT_ERROR(forward(self, NULL), status, cause);
    EXPECT_ERROR(pass(self, true, NULL), status, cause);
    expect_nan_and_no_update();
    EXPECT(isnan(state_of_rank->grad_x[0]));
    job_reach(self->job, DONE);
}

/* Behind a gate, so that all are enqueued before any can fail. One timeout must end them all. */
static void enqueue_many(const struct rank *self)
{
    EXPECT_CUDA(hold_stream(&state_of_rank->release, 60 * SBN_SECOND, NULL));
    for (int step = 0; step < 40; step++)
        EXPECT_OK(forward(self, NULL));
    sbn_store_release(&state_of_rank->release, 1);
}

static void a_timeout_writes_nan_and_names_the_absent_rank(struct rank *self)
{
    warm_up(self);
    if (only_watches(self))
        return;
    enqueue_many(self);
    expect_nan_from_now_on(self, SYNCBN_ERR_TIMEOUT, PROCESS_NAME(self->job, 1));
}

static void a_kernel_gives_up_on_a_frozen_daemon(struct rank *self)
{
    warm_up(self);
    if (only_watches(self))
        return;
    freeze(test_daemon.pid);
    enqueue_many(self);
    expect_nan_from_now_on(self, SYNCBN_ERR_TIMEOUT, "syncbnd is stopped");
}

static void a_polling_kernel_outlasts_its_worker(struct rank *self)
{
    warm_up(self);
    if (self->rank == 0)
        enqueue_many(self);
    for (int step = 0; self->rank == 1 && step < 40; step++) {
        if (step % 10 == 0) {
            EVENTUALLY(json_at(daemon_group(), "waiting/layer"));
            pid_t worker = (pid_t)json_number(daemon_group(), "worker_pid");
            EXPECT(worker > 0 && kill(worker, step % 20 ? SIGSTOP : SIGKILL) == 0);
        }
        EXPECT_OK(forward(self, NULL));
    }
    expect_done(self, 41);
}

static void a_replay_writes_nan_once_a_peer_has_gone(struct rank *self)
{
    warm_up(self);
    if (self->rank == 1)
        _exit(EXIT_SUCCESS);
    cudaStream_t stream = create_stream();
    cudaGraphExec_t step = capture_step(self, stream, stream);
    for (int replay = 0; replay < 3; replay++)
        EXPECT_CUDA(cudaGraphLaunch(step, stream));
    expect_nan_from_now_on(self, SYNCBN_ERR_PEER, PROCESS_NAME(self->job, 1));
    EXPECT_CUDA(cudaGraphExecDestroy(step));
}

static bool is_held(cudaStream_t stream)
{
    return cudaStreamQuery(stream) == cudaErrorNotReady;
}

/* The held kernels stand for an all-reduce that waits for this very rank. */
static void the_host_waits_for_the_groups_work_and_no_other(struct rank *self)
{
    struct state *state = warm_up(self);
    cudaStream_t stream = NULL, other = NULL;
    cudaGraphExec_t step = NULL;
    if (self->rank == 0) {
        stream = create_stream();
        other = create_stream();
        step = capture_step(self, stream, stream);
        EXPECT_CUDA(hold_stream(&state->release, 60 * SBN_SECOND, other));
        EXPECT_CUDA(hold_stream(&state->release, 100 * SBN_MILLISECOND, stream));
        EXPECT_CUDA(cudaGraphLaunch(step, stream));
        EXPECT_CUDA(hold_stream(&state->release, 60 * SBN_SECOND, stream));
    } else {
        EXPECT_OK(forward(self, NULL));
        sleep_seconds(0.1);
        EXPECT_OK(pass(self, true, NULL));
    }
    expect_done(self, 2);
    EXPECT(state->grad_x[0] == (self->rank ? 0.09375 : -0.09375));
    EXPECT_OK(simple_reduce(self->group, "from the host"));
    EXPECT_OK(syncbn_sit_out(self->group, NULL, 0, SYNCBN_HOST));
    EXPECT_OK(syncbn_leave_at_exit(self->group, 0));
    self->group = NULL;
    if (self->rank == 0) {
        EXPECT(is_held(stream) && is_held(other));
        sbn_store_release(&state->release, 1);
        EXPECT_CUDA(cudaDeviceSynchronize());
        EXPECT_CUDA(cudaGraphExecDestroy(step));
    }
}

static void a_bad_call_does_not_spoil_a_capture_or_count_as_nan(struct rank *self)
{
    warm_up(self);
    EXPECT_OK(forward(self, NULL));
    if (self->rank == 1) {
        EXPECT_ERROR(forward(self, NULL), SYNCBN_ERR_PEER, "name is NULL");
    } else {
        cudaStream_t stream = create_stream();
        cudaGraph_t graph = NULL;
        EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        EXPECT_ERROR(simple_reduce(self->group, NULL), SYNCBN_ERR_ARGUMENT, "name is NULL");
        EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
        EXPECT_CUDA(cudaGraphDestroy(graph));
        EVENTUALLY(syncbn_peek(self->group));
    }
    EXPECT_OK(syncbn_peek_results(self->group));
}

static void a_rank_that_succeeds_finishes_its_exchanges_at_exit(struct rank *self)
{
    warm_up(self);
    sleep_seconds(0.2 * self->rank);
    for (int step = 0; step < 5; step++)
        EXPECT_OK(forward(self, NULL));
    EXPECT_OK(syncbn_leave_at_exit(self->group, 0));
    self->group = NULL;
    EXPECT(state_of_rank->batches == 6);
}

static void a_rank_that_fails_exits_at_once(struct rank *self)
{
    warm_up(self);
    if (only_watches(self)) {
        /* The worker may serve rank 0's last request before it hears of the exit. */
        for (int step = 0; step < 2; step++)
            (void)forward(self, NULL);
        EXPECT_ERROR(syncbn_check(self->group), SYNCBN_ERR_PEER, "exiting with status 3");
        return;
    }
    EXPECT_OK(forward(self, NULL));
    EXPECT_ERROR(syncbn_leave_at_exit(self->group, 3), SYNCBN_ERR_ABORTED, "status 3");
    self->group = NULL;
    expect_nan_and_no_update();
    job_reach(self->job, DONE);
}

static void an_exit_behind_a_stuck_stream_ends(struct rank *self)
{
    struct state *state = warm_up(self);
    if (only_watches(self))
        return;
    EXPECT_CUDA(hold_stream(&state->release, 600 * SBN_SECOND, NULL));
    EXPECT_OK(forward(self, NULL));
    EXPECT_ERROR(syncbn_leave_at_exit(self->group, 0), SYNCBN_ERR_TIMEOUT, "at exit");
    self->group = NULL;
    sbn_store_release(&state->release, 1);
    expect_nan_and_no_update();
    job_reach(self->job, DONE);
}

static void a_group_stays_on_its_device_and_leaves_the_current_one_alone(struct rank *self)
{
    int current = -1;
    enter(self, true);
    EXPECT_OK(forward(self, NULL));
    EXPECT_CUDA(cudaSetDevice(1));
    EXPECT_ERROR(forward(self, NULL), SYNCBN_ERR_ARGUMENT, "bound to CUDA device 0",
                 "current device is 1");
    syncbn_leave(self->group);
    self->group = NULL;
    EXPECT_CUDA(cudaGetDevice(&current));
    EXPECT(current == 1);
}

static void poll_across_a_restart(struct rank *self)
{
    warm_up(self);
    if (self->rank == 0)
        enqueue_many(self);
    job_await(self->job, READY, 1);
    for (int step = 0; self->rank == 1 && step < 40; step++)
        EXPECT_OK(forward(self, NULL));
    expect_done(self, 41);
}

static void a_polling_kernel_outlasts_the_daemon(void **state)
{
    struct job *job = job_create(2, NULL);
    job_start(job, poll_across_a_restart);
    EVENTUALLY(json_number(daemon_group(), "exchanges") == 1 &&
               json_at(daemon_group(), "waiting/layer"));
    daemon_stop(SIGKILL);
    job_reach(job, READY);
    daemon_restart();
    assert_true(job_finish(job));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENARIO(the_host_does_not_wait, 1, 0),
        SCENARIO(a_thousand_exchanges_behind_a_long_kernel_complete, 1, 0),
        SCENARIO(a_late_gpu_finds_the_worker_awake, 1, 0),
        SCENARIO(a_change_of_stream_keeps_the_order, 1, 0),
        SCENARIO(host_exchanges_bad_calls_and_leaving_wait_for_the_stream, 1, 0),
        SCENARIO(a_graph_replays_with_new_data, 1, 0),
        SCENARIO(a_capture_cannot_hold_the_set_up, 1, 0),
        SCENARIO(ranks_that_share_a_gpu_wait_on_the_host_except_in_a_graph, 1, 0),
        SCENARIO(a_timeout_writes_nan_and_names_the_absent_rank, 1, 3),
        SCENARIO(a_kernel_gives_up_on_a_frozen_daemon, 1, 3),
        SCENARIO(a_polling_kernel_outlasts_its_worker, 1, 0),
        DAEMON_TEST(a_polling_kernel_outlasts_the_daemon),
        SCENARIO(a_replay_writes_nan_once_a_peer_has_gone, 1, 0),
        SCENARIO(the_host_waits_for_the_groups_work_and_no_other, 1, 0),
        SCENARIO(a_bad_call_does_not_spoil_a_capture_or_count_as_nan, 1, 0),
        SCENARIO(a_rank_that_succeeds_finishes_its_exchanges_at_exit, 1, 0),
        SCENARIO(a_rank_that_fails_exits_at_once, 1, 0),
        SCENARIO(an_exit_behind_a_stuck_stream_ends, 1, 3),
        SCENARIO(a_group_stays_on_its_device_and_leaves_the_current_one_alone, 2, 0),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
