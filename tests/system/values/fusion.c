/* Activations, residuals and masks. */
#include "tests/system/values/scenarios.h"

static void every_activation_works_with_every_gate(struct rank *self)
{
    FOR_EACH_ACTIVATION (activation) {
        FOR_EACH_DTYPE (dtype) {
            for (int form = 0; form < 16; form++) {
                check(self, (struct trial){.seed = form,
                                           .dtype = dtype,
                                           .channels = form & 1 ? form & 2 ? 24 : 21 : 3,
                                           .dims = 3,
                                           .images = {2, 1},
                                           .spatial = {form & 1 ? 7 + dtype : 68 + dtype},
                                           .layout = form & 1,
                                           .residual = form & 2,
                                           .backward_gets_y = form & 4,
                                           .eval = form & 8,
                                           .activation = activation,
                                           .negative_slope = 0.1});
            }
        }
    }
}

static void an_output_may_be_any_input(struct rank *self)
{
    for (enum alias first = APART; first <= OVER_GRAD_Y; first++) {
        for (enum alias second = APART; second <= OVER_GRAD_Y; second++) {
            for (int form = 0; form < 6; form++) {
                check(self, (struct trial){
                                .dtype = SYNCBN_FLOAT32 + (first + second + form) % 4,
                                .channels = 11,
                                .dims = 3,
                                .images = {2, 1},
                                .spatial = {19},
                                .layout = self->rank,
                                .alias = {[Y] = first, [GRAD_X] = first, [GRAD_RESIDUAL] = second},
                                .residual = form % 3 || second != APART,
                                .activation = form < 2 ? SYNCBN_RELU6 : SYNCBN_SILU + form % 3,
                                .backward_gets_y = form == 1});
            }
        }
    }
}

static void a_fork_and_two_halves_change_no_bit(struct rank *self)
{
    for (int form = 0; form < 28; form++) {
        struct trial trial = {
            .seed = form,
            .dtype = SYNCBN_FLOAT32 + form % 4,
            .channels = form % 5 ? 24 : 300,
            .dims = 3,
            .images = {2, 1},
            .spatial = {form % 3 ? 8 : 7},
            .layout = form / 4 % 2,
            .alias = {[GRAD_RESIDUAL] = form % 5 == 1 ? OVER_OTHER_GRAD_Y : APART},
            .residual = form % 3 != 1,
            .fused = true,
            .activation = form % 7,
            .backward_gets_y = form % 2};
        const uint32_t whole = trial_check(self->group, device, &trial);
        trial.in_halves = self->rank == form % 2;
        trial.forks = self->rank == form / 2 % 2;
        EXPECT(trial_check(self->group, device, &trial) == whole);
    }
}

/* 256 + 1 is 256 in bf16, and 2,048 + 1 is 2,048 in fp16. */
static void a_forks_sum_is_rounded_before_it_is_used(struct rank *self)
{
    for (syncbn_dtype dtype = SYNCBN_FLOAT16; dtype <= SYNCBN_BFLOAT16; dtype++) {
        const double large = dtype == SYNCBN_FLOAT16 ? 2048 : 256;
        const syncbn_batch batch = {
            .dtype = dtype, .dims = 2, .sizes = {2, 1}, .device = device->kind};
        struct tensor first = tensor_create(device, &batch, DENSE, 0, (double[]){large, large});
        struct tensor second = tensor_create(device, &batch, DENSE, 0, (double[]){1, 1});
        struct tensor saved = vector_create(device, SYNCBN_FLOAT64, 2, (double[]){1, 1});
        struct tensor grad_bias = vector_create(device, SYNCBN_FLOAT32, 1, NULL);
        const syncbn_layer layer = syncbn_layer_init("fork", 1);
        const syncbn_backward_args args = {.x = tensor_input(&second),
                                           .grad_y = tensor_input(&first),
                                           .saved = tensor_data(&saved),
                                           .grad_bias = tensor_data(&grad_bias)};
        EXPECT_OK(syncbn_backward_fused(self->group, &layer, &batch, &args,
                                        &(syncbn_fusion){.other_grad_y = tensor_input(&second)}));
        double *sum = tensor_read(&grad_bias);
        EXPECT(*sum == 2 * large);
        free(sum);
        tensor_free(&first), tensor_free(&second), tensor_free(&saved), tensor_free(&grad_bias);
    }
}

static void a_caller_may_bring_its_own_transforms(struct rank *self)
{
    FOR_EACH_DTYPE (dtype) {
        for (int present = 0; present < 4; present++) {
            check(self, (struct trial){.dtype = dtype,
                                       .channels = 37,
                                       .dims = 3,
                                       .images = {present & 1 ? 3 : 0, present & 2},
                                       .spatial = {10},
                                       .layout = dtype % 2,
                                       .activation = (dtype + present) % 2 ? SYNCBN_SILU : 0,
                                       .no_y = true,
                                       .no_grad_x = self->rank == 0,
                                       .no_parameter_gradients = dtype > 2,
                                       .coefficients = true,
                                       .recomputes = present == 1,
                                       .earlier = dtype != 2});
        }
    }
}

/* Each shape takes another way through the kernels: planes that are whole packs, long or short, and
 * rows that are whole packs, odd or folded. */
static void padding_reaches_no_result(struct rank *self)
{
    static const struct {
        syncbn_layout layout;
        int channels;
        int64_t images, length;
    } shapes[] = {{SYNCBN_CHANNELS_FIRST, 5, 3, 64},  {SYNCBN_CHANNELS_FIRST, 2, 2, 1301},
                  {SYNCBN_CHANNELS_FIRST, 8, 17, 13}, {SYNCBN_CHANNELS_LAST, 32, 3, 21},
                  {SYNCBN_CHANNELS_LAST, 261, 2, 9},  {SYNCBN_CHANNELS_LAST, 3, 4, 40}};
    int turn = 0;
    FOR_EACH_DTYPE (dtype) {
        for (int i = 0; i < COUNT_OF(shapes); i++) {
            for (enum mask_kind kind = PADDED; kind < MASK_KINDS; kind++, turn++) {
                check(self, (struct trial){.dtype = dtype,
                                           .channels = shapes[i].channels,
                                           .dims = 3,
                                           .images = {shapes[i].images, shapes[i].images - 1},
                                           .spatial = {shapes[i].length},
                                           .layout = shapes[i].layout,
                                           .masks = {kind, turn % 7 % MASK_KINDS},
                                           .activation = turn % 2 ? turn % 7 : SYNCBN_IDENTITY,
                                           .residual = turn % 4 == 1,
                                           .eval = turn % 11 == 0});
            }
        }
    }
}

static double far_from_zero(const struct sample *sample)
{
    return 1e6 + sample->noise;
}

static void a_masked_channel_is_summed_about_a_valid_value(struct rank *self)
{
    for (syncbn_dtype dtype = SYNCBN_FLOAT32; dtype <= SYNCBN_FLOAT64; dtype++)
        for (syncbn_layout layout = 0; layout <= SYNCBN_CHANNELS_LAST; layout++)
            check(self, (struct trial){.dtype = dtype,
                                       .channels = 2,
                                       .dims = 3,
                                       .images = {1, 2},
                                       .spatial = {33001},
                                       .layout = layout,
                                       .masks = {SPARSE, PADDED},
                                       .x = far_from_zero});
}

static double zero(const struct sample *sample)
{
    return 0;
}

/* With a constant x and no bias, the activation's input is exactly the residual. */
static struct trial activation_of(double (*input)(const struct sample *), int count,
                                  syncbn_activation activation, syncbn_dtype dtype)
{
    return (struct trial){.dtype = dtype,
                          .channels = 1,
                          .images = {count},
                          .no_weight = true,
                          .no_bias = true,
                          .no_grad_x = true,
                          .residual = true,
                          .activation = activation,
                          .negative_slope = 0.25,
                          .x = zero,
                          .grad_y = one,
                          .residual_value = input};
}

static double corners(const struct sample *sample)
{
    return 3.0 * (double)(sample->index - 1);
}

static void a_corner_has_the_gradient_that_pytorch_gives_it(struct rank *self)
{
    static const double at_corners[][4] = {[SYNCBN_RELU] = {0, 0, 1, 1},
                                           [SYNCBN_RELU6] = {0, 0, 1, 0},
                                           [SYNCBN_LEAKY_RELU] = {0.25, 0.25, 1, 1},
                                           [SYNCBN_HARDSWISH] = {0, 0.5, 1, 1}};
    FOR_EACH_ACTIVATION (activation) {
        if (activation == SYNCBN_SILU || activation == SYNCBN_GELU)
            continue;
        FOR_EACH_DTYPE (dtype) {
            struct trial trial = activation_of(corners, 4, activation, dtype);
            struct results results = trial_run(self->group, device, &trial);
            for (int i = 0; i < 4; i++)
                EXPECT(results.grad_residual[i] == at_corners[activation][i]);
            results_free(&results);
        }
    }
}

/* Closely from -20 to 20, and then both signs of every power of 2 that fp32 has. */
static double whole_range(const struct sample *sample)
{
    int beyond = (int)sample->index - 4000;
    return beyond < 0 ? (beyond + 2000 + sample->noise) / 100
                      : ldexp(beyond % 2 ? 1 : -1, beyond / 2 - 149);
}

static void activations_are_precise_over_the_whole_range(struct rank *self)
{
    FOR_EACH_ACTIVATION (activation) {
        check(self, activation_of(whole_range, 4554, activation, SYNCBN_FLOAT32));
        check(self, activation_of(whole_range, 4554, activation, SYNCBN_FLOAT64));
    }
}

static void both_passes_see_the_same_side_of_a_corner(struct rank *self)
{
    for (int form = 0; form < 8; form++) {
        struct trial trial = {.dtype = form & 1 ? SYNCBN_FLOAT64 : SYNCBN_FLOAT32,
                              .channels = 20,
                              .dims = 3,
                              .images = {2, 1},
                              .spatial = {45},
                              .layout = form >> 1 & 1,
                              .eval = form & 4,
                              .residual = true,
                              .residual_cancels = true,
                              .activation = SYNCBN_RELU,
                              .grad_y = one};
        struct results results = trial_run(self->group, device, &trial);
        for (int64_t i = 0; i < results.elements; i++)
            EXPECT(results.grad_residual[i] == (results.y[i] > 0));
        results_free(&results);
    }
}

static void activations_pass_on_what_is_not_finite(struct rank *self)
{
    static const struct poison poisons[] = {{INFINITY, 0}, {-INFINITY, 8}, {NAN, 41}};
    FOR_EACH_ACTIVATION (activation) {
        for (int form = 0; form < 18; form++) {
            int where = form / 3 % 3;
            check(self, (struct trial){.seed = form,
                                       .dtype = SYNCBN_FLOAT32 + (activation + form) % 4,
                                       .channels = 3,
                                       .dims = 3,
                                       .images = {2, 1},
                                       .spatial = {21},
                                       .layout = form % 2,
                                       .eval = form >= 9,
                                       .residual = where == 2,
                                       .activation = activation,
                                       .negative_slope = 0.1,
                                       .x = where == 0 ? poisoned : NULL,
                                       .grad_y = where == 1 ? poisoned : NULL,
                                       .residual_value = poisoned,
                                       .argument = &poisons[form % 3]});
        }
    }
}

const struct scenario scenarios_of_fusion[] = {
    SCENARIO(padding_reaches_no_result, 2),
    SCENARIO(a_masked_channel_is_summed_about_a_valid_value, 2),
    SCENARIO(every_activation_works_with_every_gate, 2),
    SCENARIO(an_output_may_be_any_input, 2),
    SCENARIO(a_fork_and_two_halves_change_no_bit, 2),
    SCENARIO(a_forks_sum_is_rounded_before_it_is_used, 1),
    SCENARIO(a_caller_may_bring_its_own_transforms, 2),
    SCENARIO(a_corner_has_the_gradient_that_pytorch_gives_it, 1),
    SCENARIO(activations_are_precise_over_the_whole_range, 1),
    SCENARIO(both_passes_see_the_same_side_of_a_corner, 2),
    SCENARIO(activations_pass_on_what_is_not_finite, 2),
    {0},
};
