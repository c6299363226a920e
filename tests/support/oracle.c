#include "tests/support/oracle.h"

#include <math.h>

static const double eps = 1e-5, momentum = 0.1;

static long double normalized(const struct oracle *oracle, int64_t i)
{
    return (oracle->x[i] - oracle->mean) * oracle->invstd;
}

void oracle_forward(struct oracle *oracle)
{
    oracle->mean = oracle->running_mean;
    oracle->variance = oracle->running_var;
    if (!oracle->eval) {
        /* The second round takes out the first one's rounding. */
        oracle->mean = oracle->variance = 0;
        for (int round = 0; round < 2 && oracle->count > 0; round++) {
            long double rest = 0;
            for (int64_t i = 0; i < oracle->count; i++)
                rest += oracle->x[i] - oracle->mean;
            oracle->mean += rest / oracle->count;
        }
        for (int64_t i = 0; i < oracle->count; i++)
            oracle->variance +=
                (oracle->x[i] - oracle->mean) * (oracle->x[i] - oracle->mean) / oracle->count;
    }
    oracle->invstd = 1 / sqrtl(oracle->variance + eps);
}

struct truth oracle_y(const struct oracle *oracle, int64_t i)
{
    long double residual = oracle->residual ? oracle->residual[i] : 0;
    long double y = normalized(oracle, i) * oracle->weight + oracle->bias + residual;
    return (struct truth){oracle->relu && y < 0 ? 0 : y,
                          (1 + fabsl(normalized(oracle, i))) * fabs(oracle->weight) +
                              fabs(oracle->bias) + fabsl(residual)};
}

static bool updates_running(const struct oracle *oracle)
{
    return !oracle->eval && oracle->count > 0 && isfinite(oracle->variance);
}

struct truth oracle_running_mean(const struct oracle *oracle)
{
    if (!updates_running(oracle))
        return (struct truth){oracle->running_mean, 0};
    return (struct truth){(1 - momentum) * oracle->running_mean + momentum * oracle->mean,
                          fabs(oracle->running_mean) + fabsl(oracle->mean) +
                              sqrtl(oracle->variance)};
}

struct truth oracle_running_var(const struct oracle *oracle)
{
    if (!updates_running(oracle))
        return (struct truth){oracle->running_var, 0};
    long double unbiased = oracle->variance * oracle->count / (oracle->count - 1);
    long double value = (1 - momentum) * oracle->running_var + momentum * unbiased;
    return (struct truth){value, value};
}

struct truth oracle_grad_residual(const struct oracle *oracle, int64_t i)
{
    return (struct truth){oracle->relu && oracle->y[i] <= 0 ? 0 : oracle->grad_y[i], 0};
}

struct truth oracle_grad_bias(const struct oracle *oracle, int64_t first, int64_t count)
{
    struct truth sum = {0, 0};
    for (int64_t i = first; i < first + count; i++) {
        sum.value += oracle_grad_residual(oracle, i).value;
        sum.scale += fabs(oracle->grad_y[i]);
    }
    return sum;
}

struct truth oracle_grad_weight(const struct oracle *oracle, int64_t first, int64_t count)
{
    struct truth sum = {0, 0};
    for (int64_t i = first; i < first + count; i++) {
        sum.value += oracle_grad_residual(oracle, i).value * normalized(oracle, i);
        sum.scale += fabs(oracle->grad_y[i]) * (1 + fabsl(normalized(oracle, i)));
    }
    return sum;
}

void oracle_backward(struct oracle *oracle, const double *y)
{
    oracle->y = y;
    if (oracle->eval || oracle->count == 0)
        return;
    struct truth product = oracle_grad_weight(oracle, 0, oracle->count);
    oracle->mean_gradient = oracle_grad_bias(oracle, 0, oracle->count).value / oracle->count;
    oracle->mean_product = product.value / oracle->count;
    oracle->gradient_size = product.scale / oracle->count;
}

struct truth oracle_grad_x(const struct oracle *oracle, int64_t i)
{
    long double gradient = oracle_grad_residual(oracle, i).value;
    long double gain = oracle->weight * oracle->invstd;
    if (oracle->eval)
        return (struct truth){gradient * gain, fabsl(gradient * gain)};
    return (struct truth){
        (gradient - oracle->mean_gradient - normalized(oracle, i) * oracle->mean_product) * gain,
        (fabsl(gradient) + oracle->gradient_size * (1 + fabsl(normalized(oracle, i)))) *
            fabsl(gain)};
}
