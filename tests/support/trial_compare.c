#include "tests/support/trial_run.h"

static void compare(const struct run *run, const char *what, int channel, int64_t index,
                    syncbn_dtype dtype, double actual, struct truth truth)
{
    /* Half a unit in the last place, and of the smallest number. */
    static const long double relative[] = {[SYNCBN_FLOAT32] = 0x1p-24L,
                                           [SYNCBN_FLOAT64] = 0x1p-53L,
                                           [SYNCBN_FLOAT16] = 0x1.002p-11L,
                                           [SYNCBN_BFLOAT16] = 0x1.001p-8L};
    static const long double absolute[] = {[SYNCBN_FLOAT32] = 0x1p-149L,
                                           [SYNCBN_FLOAT64] = 0,
                                           [SYNCBN_FLOAT16] = 0x1p-25L,
                                           [SYNCBN_BFLOAT16] = 0x1p-134L};
    long double tolerance = relative[dtype] * fabsl(truth.value) + absolute[dtype];
    if (truth.doubt > 0)
        tolerance += (1 + relative[dtype]) * truth.doubt;
    if (truth.scale != 0)
        tolerance += accuracy(run, channel) * truth.scale;
    bool finite = isfinite(rounded_to(dtype, (double)truth.value));
    if (finite ? !is_near(actual, truth.value, tolerance) : isfinite(actual))
        expect_failed(__FILE__, __LINE__,
                      "%s[%ld] of channel %d is %.17g, not within %Lg of %.17Lg (seed %u)", what,
                      (long)index, channel, actual, tolerance, truth.value, run->trial->seed);
}

double *check_tensor(const struct run *run, const char *what, const struct tensor *tensor,
                     struct truth (*truth)(const struct oracle *, int64_t))
{
    double *values = tensor_read(tensor);
    for (int64_t i = 0; i < tensor->elements; i++) {
        const int64_t position = position_of(run, i);
        compare(run, what, channel_of(run, i), i, run->batch.dtype, values[i],
                position < 0 ? (struct truth){0}
                             : truth(&run->oracles[channel_of(run, i)], position));
    }
    return values;
}

double *check_running(const struct run *run, const char *what, const struct tensor *tensor,
                      struct truth (*truth)(const struct oracle *))
{
    static const long double largest[] = {[SYNCBN_FLOAT32] = FLT_MAX,
                                          [SYNCBN_FLOAT64] = DBL_MAX,
                                          [SYNCBN_FLOAT16] = 65504,
                                          [SYNCBN_BFLOAT16] = 0x1.fep127};
    double *values = tensor_read(tensor);
    for (int c = 0; c < tensor->elements; c++) {
        struct truth wanted = truth(&run->oracles[c]);
        if (fabsl(wanted.value) > largest[run->running_dtype])
            wanted.value = copysignl(largest[run->running_dtype], wanted.value);
        compare(run, what, c, 0, run->running_dtype, values[c], wanted);
    }
    return values;
}

double *check_gradient(const struct run *run, const char *what, const struct tensor *tensor,
                       struct truth (*truth)(const struct oracle *, int64_t, int64_t))
{
    double *values = tensor_read(tensor);
    for (int c = 0; c < tensor->elements; c++)
        compare(run, what, c, 0, run->parameter_dtype, values[c],
                truth(&run->oracles[c], run->first, run->count));
    return values;
}

double *check_saved(const struct run *run, const struct tensor *saved)
{
    double *values = tensor_read(saved);
    for (int c = 0; c < saved->elements / 2; c++) {
        const struct oracle *oracle = &run->oracles[c];
        if (isfinite(oracle->variance))
            compare(run, "mean", c, 0, SYNCBN_FLOAT64, values[c],
                    (struct truth){oracle->mean, 1 / oracle->invstd, 0});
        compare(run, "invstd", c, 0, SYNCBN_FLOAT64, values[run->trial->channels + c],
                (struct truth){oracle->invstd, oracle->invstd, 0});
    }
    return values;
}

/* Applies them as the header says, to the whole batch. */
void check_coefficients(const struct run *run, struct tensor *coefficients, bool backward)
{
    const int64_t channels = coefficients->elements / 4;
    double *center = tensor_read(coefficients), *scale = center + channels;
    double *offset = scale + channels, *gain = offset + channels;
    for (int c = 0; c < channels; c++) {
        const struct oracle *oracle = &run->oracles[c];
        for (int64_t i = 0; i < run->total; i++) {
            long double value = ((long double)oracle->x[i] - center[c]) * scale[c] + offset[c];
            if (backward)
                value = (value + oracle_grad_residual(oracle, i).value) * gain[c];
            else if (oracle->residual)
                value += oracle->residual[i];
            compare(run, "the coefficients' result", c, i, coefficients->batch.dtype, (double)value,
                    backward ? oracle_grad_x(oracle, i) : oracle_activation_input(oracle, i));
        }
    }
    free(center);
    tensor_free(coefficients);
}

uint32_t hash_into(uint32_t hash, const double *values, int64_t count)
{
    const unsigned char *bytes = (const unsigned char *)values;
    for (size_t i = 0; i < count * sizeof *values; i++)
        hash = hash * 1000003 + bytes[i];
    return hash;
}

void expect_same_bits_everywhere(const struct run *run, const struct results *results)
{
    int channels = run->trial->channels;
    uint32_t hash = hash_into(0, results->saved, 2 * (int64_t)channels);
    if (!run->trial->no_running)
        hash = hash_into(hash_into(hash, results->running_mean, channels), results->running_var,
                         channels);
    double own = hash, total = 0;
    EXPECT_OK(syncbn_sum(run->group, "bits", &(syncbn_sums){.channels = 1, .sum = &own},
                         &(syncbn_totals){.sum = &total}));
    EXPECT(total == own * syncbn_size(run->group));
}
