/* Bad arguments and environment variables get an error that names the cause, and cost nothing. */
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"

#include <math.h>
#include <stdlib.h>

JOB_TEST(a_bad_join_is_refused, 1)
{
    syncbn_group *group = self->group;
    const char *id = self->job->id;
    EXPECT_ERROR(syncbn_new_id(NULL), SYNCBN_ERR_ARGUMENT, "NULL");
    EXPECT_ERROR(syncbn_join(NULL, id, 0, 1, NULL), SYNCBN_ERR_ARGUMENT, "NULL");
    const char *bad_ids[] = {
        NULL, "", "my-job", TEXT("%s\n", id), TEXT("%.38s", id), TEXT("%s%0400d", id, 0)};
    for (int i = 0; i < COUNT_OF(bad_ids); i++) {
        EXPECT_ERROR(syncbn_join(&group, bad_ids[i], 0, 1, NULL), SYNCBN_ERR_ARGUMENT,
                     "syncbnctl new-id");
        EXPECT(!group && !strstr(syncbn_last_error(), TEXT("%.20s", id)));
    }
    EXPECT_ERROR(syncbn_join(&group, id, 0, 0, NULL), SYNCBN_ERR_ARGUMENT, "size is 0");
    EXPECT_ERROR(syncbn_join(&group, id, -1, 2, NULL), SYNCBN_ERR_ARGUMENT, "rank is -1");
    EXPECT_ERROR(syncbn_join(&group, id, 2, 2, NULL), SYNCBN_ERR_ARGUMENT, "rank is 2", "0 to 1");
    EXPECT_ERROR(syncbn_join(&group, id, 0, 16385, NULL), SYNCBN_ERR_LIMIT, "16385", "16384");
    EXPECT_ERROR(syncbn_join(&group, id, 0, 257, NULL), SYNCBN_ERR_LIMIT, "257", "256");
    EXPECT_ERROR(syncbn_join(&group, id, 0, 1, &(syncbn_options){.timeout = -1}),
                 SYNCBN_ERR_ARGUMENT, "timeout is -1");
    EXPECT_ERROR(syncbn_join(&group, id, 0, 1, &(syncbn_options){.timeout = NAN}),
                 SYNCBN_ERR_ARGUMENT, "timeout is nan");
    EXPECT_ERROR(syncbn_join(&group, id, 0, 1, &(syncbn_options){.socket = TEXT("/%0200d", 0)}),
                 SYNCBN_ERR_ARGUMENT, "201 bytes", "107");
    EXPECT_OK(simple_reduce(self->group, "still here"));
    syncbn_leave(NULL);
    syncbn_abort(NULL, NULL);
}

static void expect_joined_alone(void)
{
    syncbn_group *group;
    EXPECT_OK(syncbn_join_env(&group));
    EXPECT(syncbn_rank(group) == 0 && syncbn_size(group) == 1);
    syncbn_leave(group);
}

static void read_the_environment(struct rank *self)
{
    syncbn_group *group;
    clearenv();
    setenv("SYNCBN_SOCKET", test_daemon.socket, 1);
    EXPECT_ERROR(syncbn_join_env(&group), SYNCBN_ERR_ARGUMENT, "SYNCBN_GROUP is not set");
    setenv("SYNCBN_GROUP", self->job->id, 1);
    EXPECT_ERROR(syncbn_join_env(&group), SYNCBN_ERR_ARGUMENT, "set RANK and WORLD_SIZE");

    /* Each launcher's variables take over from those of the one that it runs inside. */
    static const char *const launchers[][2] = {{"SLURM_PROCID", "SLURM_NTASKS"},
                                               {"PMI_RANK", "PMI_SIZE"},
                                               {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                               {"RANK", "WORLD_SIZE"}};
    for (int i = 0; i < COUNT_OF(launchers); i++) {
        setenv(launchers[i][0], "0", 1);
        EXPECT_ERROR(syncbn_join_env(&group), SYNCBN_ERR_ARGUMENT,
                     TEXT("%s is not", launchers[i][1]));
        setenv(launchers[i][1], "1", 1);
        expect_joined_alone();
        setenv(launchers[i][0], "0x", 1);
        EXPECT_ERROR(syncbn_join_env(&group), SYNCBN_ERR_ARGUMENT,
                     TEXT("%s is \"0x\"", launchers[i][0]));
    }
    setenv("RANK", "4294967296", 1);
    EXPECT_ERROR(syncbn_join_env(&group), SYNCBN_ERR_ARGUMENT, "RANK is \"4294967296\"");
    setenv("RANK", "0", 1);

    static const char *const bad[] = {"soon", "0", "-3", "5s", "nan"}, *const good[] = {
                                                                           "", "30", " 12.5 ",
                                                                           "1e30", "inf"};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        setenv("SYNCBN_TIMEOUT", bad[i], 1);
        EXPECT_ERROR(syncbn_join_env(&group), SYNCBN_ERR_ARGUMENT,
                     TEXT("SYNCBN_TIMEOUT is \"%s\"", bad[i]));
        setenv("SYNCBN_TIMEOUT", good[i], 1);
        expect_joined_alone();
    }
    setenv("SYNCBN_TIMEOUT", "0.05", 1);
    setenv("WORLD_SIZE", "2", 1);
    EXPECT_ERROR(syncbn_join_env(&group), SYNCBN_ERR_TIMEOUT, "within 0.05 s");
}

static void the_environment_is_read_or_its_fault_named(void **state)
{
    struct job *job = job_create(1, NULL);
    job_start_unjoined(job, 0, read_the_environment);
    assert_true(job_finish(job));
}

JOB_TEST(exchanges_that_every_rank_gets_wrong_leave_the_group_whole, 2)
{
    syncbn_group *group = self->group;
    double value = 0;
    const syncbn_moments moments = {1, 2, &value, &value, NULL};
    syncbn_stats stats = {.mean = &value, .invstd = &value};
    syncbn_totals totals = {.sum = &value};
    EXPECT_ERROR(syncbn_reduce(NULL, "bn", &moments, 0, &stats), SYNCBN_ERR_ARGUMENT,
                 "group is NULL");
    EXPECT_ERROR(syncbn_check(NULL), SYNCBN_ERR_ARGUMENT, "group is NULL");
    EXPECT_ERROR(syncbn_reduce(group, TEXT("%0256d", 0), &moments, 0, &stats), SYNCBN_ERR_LIMIT,
                 "256 bytes", "255");
    EXPECT_OK(simple_reduce(group, TEXT("%0255d", 0)));
    EXPECT_ERROR(syncbn_reduce(group, "bn", NULL, 0, &stats), SYNCBN_ERR_ARGUMENT,
                 "moments are NULL");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &moments, 0, NULL), SYNCBN_ERR_ARGUMENT,
                 "mean or invstd");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &moments, 0, &(syncbn_stats){.mean = &value}),
                 SYNCBN_ERR_ARGUMENT, "mean or invstd");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &moments, -1, &stats), SYNCBN_ERR_ARGUMENT,
                 "eps of -1");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &moments, NAN, &stats), SYNCBN_ERR_ARGUMENT,
                 "eps of nan");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &moments, INFINITY, &stats), SYNCBN_ERR_ARGUMENT,
                 "eps of inf");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &(syncbn_moments){0}, 0, &stats), SYNCBN_ERR_ARGUMENT,
                 "0 channels");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &(syncbn_moments){.channels = 65537}, 0, &stats),
                 SYNCBN_ERR_LIMIT, "65537", "65536");
    EXPECT_ERROR(
        syncbn_reduce(group, "bn", &(syncbn_moments){.channels = (1UL << 32) + 1}, 0, &stats),
        SYNCBN_ERR_LIMIT, "4294967297");
    EXPECT_ERROR(syncbn_reduce(group, "bn", &(syncbn_moments){1, 2, &value, NULL, NULL}, 0, &stats),
                 SYNCBN_ERR_ARGUMENT, "sumsq is NULL");
    EXPECT_ERROR(syncbn_sum(group, "bn", NULL, &totals), SYNCBN_ERR_ARGUMENT, "sums are NULL");
    EXPECT_ERROR(syncbn_sum(group, "bn", &(syncbn_sums){1, 2, NULL, NULL}, &totals),
                 SYNCBN_ERR_ARGUMENT, "sum is NULL");
    EXPECT_ERROR(syncbn_sum(group, "bn", &(syncbn_sums){1, 2, &value, NULL}, NULL),
                 SYNCBN_ERR_ARGUMENT, "global sum");
    EXPECT_OK(simple_reduce(group, "still here"));
}

JOB_TEST(halves_out_of_order_are_refused, 2)
{
    double value = 1;
    syncbn_stats stats = {.mean = &value, .invstd = &value};
    syncbn_totals totals = {.sum = &value};
    EXPECT_ERROR(syncbn_reduce_wait(self->group, &stats), SYNCBN_ERR_STATE, "syncbn_reduce_post");
    EXPECT_OK(syncbn_sum_post(self->group, "bn", &(syncbn_sums){1, 2, &value, NULL}));
    if (self->rank == 0) {
        EXPECT_ERROR(simple_reduce(self->group, "bn"), SYNCBN_ERR_STATE, "syncbn_sum_wait");
        EXPECT_ERROR(syncbn_reduce_wait(self->group, &stats), SYNCBN_ERR_STATE,
                     "syncbn_reduce_post");
        EXPECT_ERROR(syncbn_sum_wait(self->group, NULL), SYNCBN_ERR_ARGUMENT, "NULL");
    }
    EXPECT_OK(syncbn_sum_wait(self->group, &totals));
    EXPECT(value == 2);
    EXPECT_ERROR(syncbn_sum_wait(self->group, &totals), SYNCBN_ERR_STATE, "syncbn_sum_post");
    EXPECT_OK(simple_reduce(self->group, "still here"));
}

/* Rank 1 begins only when rank 0 has come back from its post. */
JOB_TEST(a_backward_post_does_not_wait_and_only_its_own_wait_ends_it, 2)
{
    double x = 2.0 * self->rank, grad_y = self->rank, grad_x = 0, saved[] = {1, 0.5};
    syncbn_layer layer = syncbn_layer_init("bn", 1);
    layer.running_mean = layer.running_var = saved;
    const syncbn_batch batch = {.dtype = SYNCBN_FLOAT64, .dims = 2, .sizes = {1, 1}};
    const syncbn_backward_args args = {
        .x.data = &x, .grad_y.data = &grad_y, .saved = saved, .grad_x.data = &grad_x};
    EXPECT_ERROR(syncbn_backward_wait(NULL), SYNCBN_ERR_ARGUMENT, "group is NULL");
    EXPECT_ERROR(syncbn_backward_wait(self->group), SYNCBN_ERR_STATE, "syncbn_backward_post");
    layer.training = false;
    EXPECT_ERROR(syncbn_backward_post(self->group, &layer, &batch, &args, NULL),
                 SYNCBN_ERR_ARGUMENT, "in eval");
    layer.training = true;

    job_await(self->job, 0, self->rank);
    EXPECT_OK(syncbn_backward_post(self->group, &layer, &batch, &args, NULL));
    job_reach(self->job, 0);
    EXPECT_ERROR(syncbn_backward_post(self->group, &layer, &batch, &args, NULL), SYNCBN_ERR_STATE,
                 "syncbn_backward_wait");
    EXPECT_ERROR(syncbn_sum_wait(self->group, &(syncbn_totals){.sum = &x}), SYNCBN_ERR_STATE,
                 "syncbn_sum_post");
    EXPECT_OK(syncbn_backward_wait(self->group));
    EXPECT(grad_x == (self->rank ? 0.1875 : -0.1875));
    EXPECT_ERROR(syncbn_backward_wait(self->group), SYNCBN_ERR_STATE, "syncbn_backward_post");
    EXPECT_OK(simple_reduce(self->group, "still here"));
}

struct call {
    syncbn_layer layer;
    syncbn_batch batch;
    syncbn_forward_args args;
    syncbn_backward_args backward;
    syncbn_fusion fusion;
};

static float data[2 * 3 * 4], running[3];
static double saved[2 * 3];

static struct call good_call(void)
{
    return (struct call){syncbn_layer_init("bn", 3),
                         {.dtype = SYNCBN_FLOAT32, .dims = 3, .sizes = {2, 3, 4}},
                         {.x.data = data, .y.data = data, .saved = saved},
                         {.x.data = data, .grad_y.data = data, .saved = saved},
                         {.activation = SYNCBN_LEAKY_RELU}};
}

/* Forward fails with one field changed. */
#define EXPECT_BAD(change, status, ...)                                                            \
    do {                                                                                           \
        struct call call = good_call();                                                            \
        (void)(change);                                                                            \
        EXPECT_ERROR(syncbn_forward(self->group, &call.layer, &call.batch, &call.args), status,    \
                     __VA_ARGS__);                                                                 \
    } while (0)

JOB_TEST(a_bad_shape_or_tensor_is_refused, 2)
{
    const int64_t overlapping[] = {12, 4, 0}, endless[] = {INT64_MIN, 4, 1};
    EXPECT_BAD(call.batch.dtype = 0, SYNCBN_ERR_ARGUMENT, "layer \"bn\"", "dtype is 0");
    EXPECT_BAD(call.batch.layout = 7, SYNCBN_ERR_ARGUMENT, "layout is 7");
    EXPECT_BAD(call.batch.device = 7, SYNCBN_ERR_ARGUMENT, "device is 7");
    EXPECT_BAD(call.batch.dims = 1, SYNCBN_ERR_ARGUMENT, "1 dimensions");
    EXPECT_BAD(call.batch.dims = 9, SYNCBN_ERR_ARGUMENT, "9 dimensions", "2 to 8");
    EXPECT_BAD(call.batch.sizes[2] = -4, SYNCBN_ERR_ARGUMENT, "size 2 is -4");
    EXPECT_BAD(call.batch.sizes[0] = call.batch.sizes[2] = INT64_C(1) << 32, SYNCBN_ERR_LIMIT,
               "2^56");
    EXPECT_BAD(call.args.x.data = NULL, SYNCBN_ERR_ARGUMENT, "x is NULL");
    EXPECT_BAD(call.args.y.data = NULL, SYNCBN_ERR_ARGUMENT, "y is NULL");
    EXPECT_BAD(call.args.x.data = (char *)data + 2, SYNCBN_ERR_ARGUMENT, "x is not aligned");
    EXPECT_BAD(call.args.y.strides = overlapping, SYNCBN_ERR_ARGUMENT, "stride 2 of y is 0");
    EXPECT_BAD(call.args.x.strides = endless, SYNCBN_ERR_ARGUMENT, "stride 0 of x");
    EXPECT_OK(simple_reduce(self->group, "still here"));
}

JOB_TEST(a_bad_layer_is_refused, 2)
{
    EXPECT_BAD(call.layer.name = NULL, SYNCBN_ERR_ARGUMENT, "name is NULL");
    EXPECT_BAD(call.layer.channels = 65537, SYNCBN_ERR_LIMIT, "65536");
    EXPECT_BAD(call.layer.eps = -1, SYNCBN_ERR_ARGUMENT, "eps of -1");
    EXPECT_BAD(call.layer.momentum = 1.5, SYNCBN_ERR_ARGUMENT, "momentum is 1.5");
    EXPECT_BAD(call.layer.momentum = NAN, SYNCBN_ERR_ARGUMENT, "momentum is nan");
    EXPECT_BAD(call.layer.parameter_dtype = 9, SYNCBN_ERR_ARGUMENT, "parameter_dtype is 9");
    EXPECT_BAD(call.layer.weight = (char *)running + 1, SYNCBN_ERR_ARGUMENT,
               "weight is not aligned");
    EXPECT_BAD(call.layer.running_mean = running, SYNCBN_ERR_ARGUMENT, "running_var");
    EXPECT_BAD(call.layer.training = false, SYNCBN_ERR_ARGUMENT, "eval needs running_mean");
    EXPECT_BAD(call.args.saved = NULL, SYNCBN_ERR_ARGUMENT, "saved is NULL");
    EXPECT_BAD((call.layer.momentum = SYNCBN_CUMULATIVE,
                call.layer.running_mean = call.layer.running_var = running),
               SYNCBN_ERR_ARGUMENT, "num_batches_tracked");
    setenv("SYNCBN_CPU", "mmx", 1);
    EXPECT_BAD(0, SYNCBN_ERR_ARGUMENT, "SYNCBN_CPU is \"mmx\"", "portable");
    unsetenv("SYNCBN_CPU");

    struct call call = good_call();
    EXPECT_ERROR(syncbn_forward(NULL, &call.layer, &call.batch, &call.args), SYNCBN_ERR_ARGUMENT,
                 "group is NULL");
    EXPECT_ERROR(syncbn_forward(self->group, NULL, &call.batch, &call.args), SYNCBN_ERR_ARGUMENT,
                 "layer is NULL");
    EXPECT_ERROR(syncbn_forward(self->group, &call.layer, NULL, &call.args), SYNCBN_ERR_ARGUMENT,
                 "batch is NULL");
    EXPECT_ERROR(syncbn_backward(self->group, &call.layer, &call.batch, NULL), SYNCBN_ERR_ARGUMENT,
                 "arguments are NULL");
    syncbn_backward_args backward = {.x.data = data, .saved = saved};
    EXPECT_ERROR(syncbn_backward(self->group, &call.layer, &call.batch, &backward),
                 SYNCBN_ERR_ARGUMENT, "grad_y is NULL");
    backward.grad_y.data = data;
    call.layer.relu = true;
    EXPECT_ERROR(syncbn_backward(self->group, &call.layer, &call.batch, &backward),
                 SYNCBN_ERR_ARGUMENT, ": y is NULL");
    EXPECT_OK(syncbn_forward(self->group, &call.layer, &call.batch, &call.args));
}

/* A fused call fails with one field changed. */
#define EXPECT_BAD_FUSED(function, arguments, change, ...)                                         \
    do {                                                                                           \
        struct call call = good_call();                                                            \
        (void)(change);                                                                            \
        EXPECT_ERROR(                                                                              \
            function(self->group, &call.layer, &call.batch, &call.arguments, &call.fusion),        \
            SYNCBN_ERR_ARGUMENT, __VA_ARGS__);                                                     \
    } while (0)
#define EXPECT_BAD_FORWARD(...) EXPECT_BAD_FUSED(syncbn_forward_fused, args, __VA_ARGS__)
#define EXPECT_BAD_BACKWARD(...) EXPECT_BAD_FUSED(syncbn_backward_fused, backward, __VA_ARGS__)

static void make_eval(struct call *call)
{
    call->layer.training = false;
    call->layer.running_mean = call->layer.running_var = running;
}

JOB_TEST(a_bad_fusion_is_refused, 2)
{
    EXPECT_BAD_FORWARD(call.fusion.activation = 7, "layer \"bn\"", "activation is 7");
    EXPECT_BAD_BACKWARD(call.fusion.activation = -1, "activation is -1");
    EXPECT_BAD_FORWARD(call.fusion.negative_slope = -0.5, "negative slope is -0.5");
    EXPECT_BAD_FORWARD(call.fusion.negative_slope = NAN, "negative slope is nan");
    EXPECT_BAD_BACKWARD(call.fusion.negative_slope = INFINITY, "negative slope is inf");
    EXPECT_BAD_FORWARD(call.fusion.reserved[4] = 1, "reserved");
    EXPECT_BAD_FORWARD(call.layer.relu = true, "relu is set");
    EXPECT_BAD_BACKWARD(call.layer.relu = true, "relu is set");
    EXPECT_BAD_FORWARD(call.args.residual.data = data, "residual from the fusion");
    EXPECT_BAD_FORWARD(call.fusion.residual.data = (char *)data + 1, "residual is not aligned");
    EXPECT_BAD_FORWARD((make_eval(&call), call.args.y.data = NULL), "y is NULL");
    EXPECT_BAD_FORWARD(call.args.saved = (void *)((char *)saved + 4), "saved is not aligned");
    EXPECT_BAD_BACKWARD(call.backward.grad_residual.data = data, ": residual is NULL");
    EXPECT_BAD_BACKWARD(call.fusion.coefficients = (char *)saved + 2,
                        "coefficients is not aligned");
    EXPECT_BAD_BACKWARD((make_eval(&call), call.fusion.coefficients = saved), "coefficients",
                        "only training");
    EXPECT_BAD_FORWARD((make_eval(&call), call.fusion.earlier = &call.layer), "earlier",
                       "only training");
    const syncbn_layer narrower = syncbn_layer_init("bn", 1);
    EXPECT_BAD_FORWARD(call.fusion.earlier = &narrower, "the earlier layer must have the same");
    const syncbn_input far_mask = {data, (const int64_t[]){INT64_MAX, 1, 1}};
    EXPECT_BAD_FORWARD(call.fusion.mask = far_mask, "stride 0 of the mask");
    EXPECT_BAD_FORWARD(call.fusion.mask.data = data, "valid is NULL");
    EXPECT_OK(simple_reduce(self->group, "still here"));
}

JOB_TEST(cuda_without_a_gpu_is_an_error_and_the_host_still_works, 1)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    EXPECT(syncbn_prepare_cuda(self->group) == SYNCBN_ERR_CUDA);
    EXPECT_BAD(call.batch.device = SYNCBN_CUDA, SYNCBN_ERR_CUDA, "CUDA");
    EXPECT_OK(simple_reduce(self->group, "still here"));
}

JOB_TEST(eval_on_one_rank_exchanges_nothing, 2)
{
    struct call call = good_call();
    call.layer.training = false;
    if (self->rank == 0) {
        EXPECT_ERROR(syncbn_forward(self->group, &call.layer, &call.batch, &call.args),
                     SYNCBN_ERR_ARGUMENT, "eval needs");
        call.layer.running_mean = call.layer.running_var = running;
        EXPECT_OK(syncbn_forward(self->group, &call.layer, &call.batch, &call.args));
    }
    EXPECT_OK(simple_reduce(self->group, "first"));
}

JOB_TEST(a_bad_recomputation_does_not_reach_the_group, 2)
{
    struct call call = good_call();
    call.args.saved = NULL;
    if (self->rank == 0)
        EXPECT_ERROR(syncbn_recompute(&call.layer, &call.batch, &call.args, NULL),
                     SYNCBN_ERR_ARGUMENT, "saved is NULL");
    EXPECT_OK(simple_reduce(self->group, "still here"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(a_bad_join_is_refused),
        DAEMON_TEST(the_environment_is_read_or_its_fault_named),
        DAEMON_TEST(exchanges_that_every_rank_gets_wrong_leave_the_group_whole),
        DAEMON_TEST(halves_out_of_order_are_refused),
        DAEMON_TEST(a_backward_post_does_not_wait_and_only_its_own_wait_ends_it),
        DAEMON_TEST(a_bad_shape_or_tensor_is_refused),
        DAEMON_TEST(a_bad_layer_is_refused),
        DAEMON_TEST(a_bad_fusion_is_refused),
        DAEMON_TEST(cuda_without_a_gpu_is_an_error_and_the_host_still_works),
        DAEMON_TEST(eval_on_one_rank_exchanges_nothing),
        DAEMON_TEST(a_bad_recomputation_does_not_reach_the_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
