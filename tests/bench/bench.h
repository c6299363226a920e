/* What the benchmarks share. Figures on a shared machine wander, so each one alternates its subject
 * with a floor in short rounds, and reports the median of the rounds' ratios. */
#pragma once

#include <stdbool.h>

enum { MOST_ROUNDS = 200, BENCH_NODES = 4 };

struct comparison {
    int rounds;
    double subject[MOST_ROUNDS], floor[MOST_ROUNDS];
};

void comparison_add(struct comparison *comparison, double subject, double floor);
double comparison_ratio(const struct comparison *comparison);
double median(const double *values, int count);

/* "ok" or "MISSED". */
const char *verdict(double figure, double target);

/* Each prints its table, and returns false only if something failed to run or gave a wrong result.
 */
bool bench_exchange(void);
bool bench_figures(void);
bool bench_kernels(void);
bool bench_service(void);
bool bench_coordinator(void);
bool bench_recovery(void);
bool bench_nodes(void);
