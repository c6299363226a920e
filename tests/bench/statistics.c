#include "tests/bench/bench.h"
#include "tests/support/expect.h"

#include <stdlib.h>
#include <string.h>

void comparison_add(struct comparison *comparison, double subject, double floor)
{
    EXPECT(comparison->rounds < MOST_ROUNDS);
    comparison->subject[comparison->rounds] = subject;
    comparison->floor[comparison->rounds++] = floor;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(const double *values, int count)
{
    double *sorted = memcpy(allocate(count, sizeof *sorted), values, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, ascending);
    double middle = (sorted[(count - 1) / 2] + sorted[count / 2]) / 2;
    free(sorted);
    return middle;
}

double comparison_ratio(const struct comparison *comparison)
{
    double ratios[MOST_ROUNDS];
    for (int round = 0; round < comparison->rounds; round++)
        ratios[round] = comparison->subject[round] / comparison->floor[round];
    return median(ratios, comparison->rounds);
}

const char *verdict(double figure, double target)
{
    return figure <= target ? "ok" : "MISSED";
}
