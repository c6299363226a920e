/* A trial's calls of the library. */
#include "tests/support/trial_run.h"

static bool is_fused(const struct run *run)
{
    const struct trial *trial = run->trial;
    return trial->fused || trial->activation || trial->no_y || trial->coefficients ||
           trial->earlier || trial->forks || trial->in_halves || run->stored_mask.data;
}

/* A fork's two terms add up exactly. */
static double value_of(const struct run *run, enum trial_tensor which, int64_t index)
{
    if (!run->trial->forks || (which != GRAD_Y && which != OTHER_GRAD_Y))
        return run->whole[which][index];
    const double sum = run->whole[GRAD_Y][index];
    const double first = index % 3 == 0 ? 0 : index % 3 == 1 && fabs(sum) < 1e4 ? 2 * sum : sum;
    return which == GRAD_Y ? first : first == sum ? 0 : sum - first;
}

static struct tensor make_tensor(const struct run *run, enum trial_tensor which, bool filled)
{
    static const double padding[] = {NAN, INFINITY, -1e4};
    int64_t elements = run->mask.count * run->trial->channels;
    double *values = filled ? allocate(elements, sizeof *values) : NULL;
    for (int64_t i = 0; filled && i < elements; i++) {
        const int64_t position = position_of(run, i);
        values[i] = position < 0 ? padding[(i + which) % COUNT_OF(padding)]
                                 : value_of(run, which, channel_of(run, i) * run->total + position);
    }
    struct tensor tensor = tensor_create(run->device, &run->batch, run->trial->storage[which],
                                         run->trial->lead[which], values);
    free(values);
    return tensor;
}

static struct tensor make_coefficients(const struct run *run)
{
    syncbn_dtype dtype = run->batch.dtype == SYNCBN_FLOAT64 ? SYNCBN_FLOAT64 : SYNCBN_FLOAT32;
    return vector_create(run->device, dtype,
                         run->trial->coefficients ? 4 * run->trial->channels : 0, NULL);
}

static struct tensor make_vector(const struct run *run, bool wanted, syncbn_dtype dtype,
                                 const double *values)
{
    return wanted ? vector_create(run->device, dtype, run->trial->channels, values)
                  : (struct tensor){0};
}

static void free_tensors(struct tensor *const *tensors)
{
    for (; *tensors; tensors++)
        tensor_free(*tensors);
}

/* The tensors of one call. Those that it lacks are all zeros. */
struct call {
    struct tensor tensors[TRIAL_TENSORS];
    bool is_free_input[TRIAL_TENSORS]; /* no output is written over it yet */
};

static syncbn_input add_input(const struct run *run, struct call *call, enum trial_tensor which,
                              bool wanted)
{
    if (wanted)
        call->tensors[which] = make_tensor(run, which, true);
    call->is_free_input[which] = wanted;
    return tensor_input(&call->tensors[which]);
}

static const struct tensor *add_output(const struct run *run, struct call *call,
                                       enum trial_tensor which, bool wanted)
{
    static const enum trial_tensor inputs[] = {[OVER_X] = X,
                                               [OVER_RESIDUAL] = RESIDUAL,
                                               [OVER_Y] = Y,
                                               [OVER_GRAD_Y] = GRAD_Y,
                                               [OVER_OTHER_GRAD_Y] = OTHER_GRAD_Y};
    enum alias alias = run->trial->alias[which];
    if (wanted && alias != APART && call->is_free_input[inputs[alias]]) {
        call->is_free_input[inputs[alias]] = false;
        return &call->tensors[inputs[alias]];
    }
    if (wanted)
        call->tensors[which] = make_tensor(run, which, false);
    return &call->tensors[which];
}

static void free_call(struct call *call)
{
    for (int which = 0; which < TRIAL_TENSORS; which++)
        tensor_free(&call->tensors[which]);
}

static syncbn_fusion fusion_of(const struct run *run, syncbn_input residual,
                               const struct tensor *coefficients)
{
    return (syncbn_fusion){.activation = run->trial->activation,
                           .negative_slope = run->trial->negative_slope,
                           .residual = residual,
                           .mask = run->stored_mask,
                           .valid = tensor_data(&run->valid),
                           .coefficients = tensor_data(coefficients),
                           .parameters = tensor_data(&run->saved_parameters)};
}

static void run_forward(const struct run *run, const syncbn_layer *layer,
                        const syncbn_layer *earlier, double *saved, bool again,
                        struct results *results)
{
    const struct trial *trial = run->trial;
    syncbn_group *group = trial->without_group ? NULL : run->group;
    struct call call = {0};
    syncbn_forward_args args = {.x = add_input(run, &call, X, true), .saved = saved};
    struct tensor coefficients = make_coefficients(run);
    syncbn_fusion fusion =
        fusion_of(run, add_input(run, &call, RESIDUAL, trial->residual), &coefficients);
    fusion.earlier = earlier;
    const struct tensor *y = add_output(run, &call, Y, !trial->no_y);
    args.y = tensor_output(y);
    if (again) {
        EXPECT_OK(syncbn_recompute(layer, &run->batch, &args, &fusion));
    } else if (is_fused(run)) {
        EXPECT_OK(syncbn_forward_fused(group, layer, &run->batch, &args, &fusion));
    } else {
        args.residual = fusion.residual;
        EXPECT_OK(syncbn_forward(group, layer, &run->batch, &args));
    }
    results->y = check_tensor(run, "y", y, oracle_y);
    check_coefficients(run, &coefficients, false);
    free_call(&call);
}

static void run_backward(const struct run *run, const syncbn_layer *layer, const double *saved,
                         struct results *results)
{
    const struct trial *trial = run->trial;
    syncbn_group *group = trial->without_group ? NULL : run->group;
    struct tensor grad_weight =
        make_vector(run, !trial->no_parameter_gradients, run->parameter_dtype, NULL);
    struct tensor grad_bias =
        make_vector(run, !trial->no_parameter_gradients, run->parameter_dtype, NULL);
    struct tensor coefficients = make_coefficients(run);
    struct call call = {0};
    /* A y that cannot serve as the gate is all zeros, and must be ignored. */
    syncbn_backward_args args = {
        .x = add_input(run, &call, X, true),
        .y = add_input(run, &call, Y, trial->relu || trial->backward_gets_y),
        .grad_y = add_input(run, &call, GRAD_Y, true),
        .saved = saved,
        .grad_weight = tensor_data(&grad_weight),
        .grad_bias = tensor_data(&grad_bias)};
    bool reads_residual = trial->residual && trial->activation && !gates_with_y(trial);
    syncbn_fusion fusion =
        fusion_of(run, add_input(run, &call, RESIDUAL, reads_residual), &coefficients);
    fusion.other_grad_y = add_input(run, &call, OTHER_GRAD_Y, trial->forks);
    const struct tensor *grad_x = add_output(run, &call, GRAD_X, !trial->no_grad_x);
    const struct tensor *grad_residual =
        add_output(run, &call, GRAD_RESIDUAL, trial->residual && !trial->no_grad_residual);
    args.grad_x = tensor_output(grad_x);
    args.grad_residual = tensor_output(grad_residual);
    if (trial->in_halves) {
        EXPECT_OK(syncbn_backward_post(group, layer, &run->batch, &args, &fusion));
        /* The library must have its own copy of these. */
        memset(&args, 0xff, sizeof args);
        memset(&fusion, 0xff, sizeof fusion);
        EXPECT_OK(syncbn_backward_wait(group));
    } else if (is_fused(run)) {
        EXPECT_OK(syncbn_backward_fused(group, layer, &run->batch, &args, &fusion));
    } else {
        EXPECT_OK(syncbn_backward(group, layer, &run->batch, &args));
    }
    results->grad_x = check_tensor(run, "grad_x", grad_x, oracle_grad_x);
    results->grad_residual =
        check_tensor(run, "grad_residual", grad_residual, oracle_grad_residual);
    results->grad_weight = check_gradient(run, "grad_weight", &grad_weight, oracle_grad_weight);
    results->grad_bias = check_gradient(run, "grad_bias", &grad_bias, oracle_grad_bias);
    check_coefficients(run, &coefficients, true);
    free_call(&call);
    free_tensors((struct tensor *[]){&grad_weight, &grad_bias, NULL});
}

/* A layer's running statistics and counter. */
struct running {
    struct tensor mean, variance;
    int64_t *batches;
};

enum { BATCHES_BEFORE = 41 };

static struct running attach_running(const struct run *run, syncbn_layer *layer, bool filled)
{
    const bool wanted = !run->trial->no_running;
    const int64_t batches = filled ? BATCHES_BEFORE : -1;
    struct running running = {
        make_vector(run, wanted, run->running_dtype, filled ? run->parameters[RUNNING_MEAN] : NULL),
        make_vector(run, wanted, run->running_dtype, filled ? run->parameters[RUNNING_VAR] : NULL),
        run->device->copy_in(&batches, sizeof batches)};
    layer->running_mean = tensor_data(&running.mean);
    layer->running_var = tensor_data(&running.variance);
    layer->num_batches_tracked = running.batches;
    return running;
}

static void finish_running(const struct run *run, struct running *running, int64_t wanted_batches)
{
    int64_t batches;
    run->device->copy_out(&batches, running->batches, sizeof batches);
    EXPECT(batches == wanted_batches);
    run->device->release(running->batches, sizeof batches);
    free_tensors((struct tensor *[]){&running->mean, &running->variance, NULL});
}

static struct truth mean_before(const struct oracle *oracle)
{
    return (struct truth){.value = oracle->running_mean};
}

static struct truth variance_before(const struct oracle *oracle)
{
    return (struct truth){.value = oracle->running_var};
}

static void recompute(const struct run *run, const syncbn_layer *first, double *saved,
                      const struct results *results)
{
    syncbn_layer layer = *first;
    struct running copy =
        run->trial->earlier ? attach_running(run, &layer, false) : (struct running){0};
    struct results again = {0};
    run_forward(run, &layer, run->trial->earlier ? first : NULL, saved, true, &again);
    EXPECT(run->trial->no_y ||
           memcmp(again.y, results->y, results->elements * sizeof *again.y) == 0);
    free(again.y);
    if (run->trial->earlier) {
        free(check_running(run, "the copy of running_mean", &copy.mean, oracle_running_mean));
        free(check_running(run, "the copy of running_var", &copy.variance, oracle_running_var));
        finish_running(run, &copy, BATCHES_BEFORE + 1);
    }
}

static struct results run_layer(const struct run *run)
{
    const struct trial *trial = run->trial;
    struct tensor weight =
        make_vector(run, !trial->no_weight, run->parameter_dtype, run->parameters[WEIGHT]);
    struct tensor bias =
        make_vector(run, !trial->no_bias, run->parameter_dtype, run->parameters[BIAS]);
    struct tensor saved =
        vector_create(run->device, SYNCBN_FLOAT64, trial->eval ? 0 : 2 * trial->channels, NULL);

    syncbn_layer layer = syncbn_layer_init("trial", trial->channels);
    layer.training = !trial->eval;
    layer.relu = trial->relu;
    layer.parameter_dtype = trial->parameter_dtype;
    layer.running_dtype = trial->running_dtype;
    layer.weight = tensor_data(&weight);
    layer.bias = tensor_data(&bias);
    syncbn_layer earlier = layer;
    struct running now = attach_running(run, &layer, !trial->earlier), before = {0};
    if (trial->earlier)
        before = attach_running(run, &earlier, true);

    struct results results = {.elements = run->mask.count * trial->channels};
    run_forward(run, &layer, trial->earlier ? &earlier : NULL, tensor_data(&saved), false,
                &results);
    if (trial->saves_parameters)
        layer.bias = NULL;
    if (trial->recomputes)
        recompute(run, &layer, tensor_data(&saved), &results);
    run_backward(run, &layer, tensor_data(&saved), &results);
    results.bias = tensor_read(&bias);
    results.saved = check_saved(run, &saved);
    results.running_mean = check_running(run, "running_mean", &now.mean, oracle_running_mean);
    results.running_var = check_running(run, "running_var", &now.variance, oracle_running_var);
    finish_running(run, &now, BATCHES_BEFORE + !trial->eval);
    if (trial->earlier) {
        free(check_running(run, "the earlier running_mean", &before.mean, mean_before));
        free(check_running(run, "the earlier running_var", &before.variance, variance_before));
        finish_running(run, &before, BATCHES_BEFORE);
    }
    if (!trial->eval)
        expect_same_bits_everywhere(run, &results);
    free_tensors((struct tensor *[]){&weight, &bias, &saved, NULL});
    return results;
}

struct results trial_run(syncbn_group *group, const struct device *device,
                         const struct trial *trial)
{
    struct run run = {.trial = trial, .device = device, .group = group};
    trial_solve(&run);
    struct results results = run_layer(&run);
    double *valid = tensor_read(&run.valid);
    EXPECT(run.valid.elements == 0 || *valid == (double)run.count);
    free(valid);
    trial_free_solution(&run);
    return results;
}

void results_free(struct results *results)
{
    double *arrays[] = {results->y,           results->grad_x,       results->grad_residual,
                        results->grad_weight, results->grad_bias,    results->bias,
                        results->saved,       results->running_mean, results->running_var};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
}

uint32_t trial_check(syncbn_group *group, const struct device *device, const struct trial *trial)
{
    struct results results = trial_run(group, device, trial);
    uint32_t hash = hash_into(0, results.y, trial->no_y ? 0 : results.elements);
    hash = hash_into(hash, results.grad_x, trial->no_grad_x ? 0 : results.elements);
    hash = hash_into(hash, results.saved, trial->eval ? 0 : 2 * trial->channels);
    results_free(&results);
    return hash;
}
