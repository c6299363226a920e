/* Plain batch normalization over a whole batch, straight from its definition. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A right value, and the size of the terms that make it up, against which an error is measured. */
struct truth {
    long double value, scale;
};

/* One channel. Arrays have `count` values; `residual` may be NULL. */
struct oracle {
    int64_t count;
    const double *x, *residual, *grad_y;
    double weight, bias, running_mean, running_var;
    bool eval, relu;

    /* Set by oracle_forward and oracle_backward. */
    long double mean, variance, invstd;
    long double mean_gradient, mean_product, gradient_size;
    const double *y;
};

void oracle_forward(struct oracle *oracle);
struct truth oracle_y(const struct oracle *oracle, int64_t i);
struct truth oracle_running_mean(const struct oracle *oracle);
struct truth oracle_running_var(const struct oracle *oracle);

/* `y` decides where ReLU lets the gradient through. */
void oracle_backward(struct oracle *oracle, const double *y);
struct truth oracle_grad_x(const struct oracle *oracle, int64_t i);
struct truth oracle_grad_residual(const struct oracle *oracle, int64_t i);

/* Over one rank's values. */
struct truth oracle_grad_weight(const struct oracle *oracle, int64_t first, int64_t count);
struct truth oracle_grad_bias(const struct oracle *oracle, int64_t first, int64_t count);
