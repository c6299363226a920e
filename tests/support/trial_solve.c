#include "tests/support/trial_run.h"

static void measure(struct run *run)
{
    const struct trial *trial = run->trial;
    int rank = syncbn_rank(run->group);
    run->batch = (syncbn_batch){.threads = trial->threads,
                                .run_on_threads = trial->run_on_threads,
                                .dtype = trial->dtype ? trial->dtype : SYNCBN_FLOAT32,
                                .dims = trial->dims ? trial->dims : 2,
                                .sizes = {trial->images[rank], trial->channels},
                                .layout = trial->layout,
                                .device = run->device->kind};
    run->parameter_dtype = run->batch.dtype == SYNCBN_FLOAT64 ? SYNCBN_FLOAT64 : SYNCBN_FLOAT32;
    if (trial->parameter_dtype)
        run->parameter_dtype = trial->parameter_dtype;
    run->running_dtype = trial->running_dtype ? trial->running_dtype : run->parameter_dtype;
    run->plane = 1;
    for (int dim = 2; dim < run->batch.dims; dim++)
        run->plane *= run->batch.sizes[dim] = trial->spatial[dim - 2];
}

static void make_masks(struct run *run, bool all_padding)
{
    const struct trial *trial = run->trial;
    const int rank = syncbn_rank(run->group);
    run->total = 0;
    for (int other = 0; other < syncbn_size(run->group); other++) {
        struct mask mask = mask_create(all_padding ? ALL_PADDING : trial->masks[other],
                                       trial->seed + other, trial->images[other], run->plane);
        if (other == rank) {
            run->first = run->total;
            run->count = mask.valid;
            mask_free(&run->mask);
            run->mask = mask;
        }
        run->total += run->counts[other] = mask.valid;
        if (other != rank)
            mask_free(&mask);
    }
}

static double plain_noise(const struct sample *sample)
{
    return sample->noise;
}

/* Ranks and channels differ, so that mixing any of them up shows. */
static double varied_noise(const struct sample *sample)
{
    return sample->noise * (1 + sample->channel % 3) + sample->channel % 7 - sample->rank;
}

static double *generate(const struct run *run, struct random *random,
                        double (*value)(const struct sample *))
{
    const struct trial *trial = run->trial;
    double *values = allocate(run->total * trial->channels, sizeof *values), *next = values;
    struct sample sample = {.argument = trial->argument};
    for (sample.channel = 0; sample.channel < trial->channels; sample.channel++) {
        for (sample.rank = 0; sample.rank < syncbn_size(run->group); sample.rank++) {
            sample.count = run->counts[sample.rank];
            for (sample.index = 0; sample.index < sample.count; sample.index++) {
                sample.noise = random_normal(random);
                *next++ = rounded_to(run->batch.dtype, value(&sample));
            }
        }
    }
    return values;
}

static void solve_channel(struct run *run, int channel, struct random *random)
{
    const struct trial *trial = run->trial;
    double **parameters = run->parameters;
    /* So that values reach the corners at 3 and 6. */
    const double spread = trial->activation ? 3 : 1;
    parameters[WEIGHT][channel] =
        trial->no_weight ? 1 : rounded_to(run->parameter_dtype, spread * random_normal(random));
    parameters[BIAS][channel] =
        trial->no_bias ? 0 : rounded_to(run->parameter_dtype, random_normal(random));
    /* Only eval needs running statistics that vary. */
    parameters[RUNNING_MEAN][channel] =
        trial->eval ? rounded_to(run->running_dtype, random_normal(random)) : 0;
    parameters[RUNNING_VAR][channel] =
        trial->eval ? rounded_to(run->running_dtype, 0.5 + random_uniform(random)) : 1;

    int64_t start = channel * run->total;
    struct oracle *oracle = &run->oracles[channel];
    *oracle = (struct oracle){
        .count = run->total,
        .x = run->whole[X] + start,
        .residual = trial->residual ? run->whole[RESIDUAL] + start : NULL,
        .grad_y = run->whole[GRAD_Y] + start,
        .weight = parameters[WEIGHT][channel],
        .bias = parameters[BIAS][channel],
        .running_mean = parameters[RUNNING_MEAN][channel],
        .running_var = parameters[RUNNING_VAR][channel],
        .eval = trial->eval,
        .activation = trial->relu ? SYNCBN_RELU : trial->activation,
        .negative_slope = trial->activation == SYNCBN_LEAKY_RELU ? trial->negative_slope : 0};
    oracle_forward(oracle);
    for (int64_t i = 0; i < run->total && trial->residual_cancels; i++) {
        double *residual = &run->whole[RESIDUAL][start + i];
        *residual = rounded_to(run->batch.dtype,
                               (double)(*residual - oracle_activation_input(oracle, i).value));
    }
    /* Backward is given the oracle's y, so that all agree on which side of 0 each value fell. */
    for (int64_t i = 0; i < run->total && gates_with_y(trial); i++)
        run->whole[Y][start + i] = rounded_to(run->batch.dtype, (double)oracle_y(oracle, i).value);
    oracle_backward(oracle, gates_with_y(trial) ? run->whole[Y] + start : NULL,
                    accuracy(run, channel));
}

static void solve(struct run *run)
{
    const struct trial *trial = run->trial;
    struct random random = random_from(trial->seed);
    run->whole[X] = generate(run, &random, trial->x ? trial->x : varied_noise);
    run->whole[GRAD_Y] = generate(run, &random, trial->grad_y ? trial->grad_y : plain_noise);
    if (trial->residual)
        run->whole[RESIDUAL] =
            generate(run, &random, trial->residual_value ? trial->residual_value : plain_noise);
    run->whole[Y] = allocate(run->total * trial->channels, sizeof(double));
    run->oracles = allocate(trial->channels, sizeof *run->oracles);
    for (int parameter = 0; parameter < PARAMETERS; parameter++)
        run->parameters[parameter] = allocate(trial->channels, sizeof(double));
    for (int channel = 0; channel < trial->channels; channel++)
        solve_channel(run, channel, &random);
}

void trial_solve(struct run *run)
{
    measure(run);
    make_masks(run, false);
    /* Training refuses one value in all. */
    if (run->total == 1 && run->trial->masks[0])
        make_masks(run, true);
    run->stored_mask = mask_store(&run->mask, run->device, &run->batch, run->trial->mask_has_gaps);
    run->saved_parameters =
        vector_create(run->device, SYNCBN_FLOAT64,
                      run->trial->saves_parameters ? 2 * run->trial->channels : 0, NULL);
    run->valid = vector_create(run->device, SYNCBN_FLOAT64,
                               run->stored_mask.data && !run->trial->eval, NULL);
    solve(run);
}

void trial_free_solution(struct run *run)
{
    for (int which = 0; which < TRIAL_TENSORS; which++)
        free(run->whole[which]);
    for (int parameter = 0; parameter < PARAMETERS; parameter++)
        free(run->parameters[parameter]);
    free(run->oracles);
    tensor_free(&run->valid);
    tensor_free(&run->saved_parameters);
    mask_free(&run->mask);
}
