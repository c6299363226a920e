/* What a process holds. */
#pragma once

#include <sys/types.h>

struct footprint {
    long own_kibibytes, mapped_kibibytes;
    int descriptors; /* -1 where this user may not look */
};

struct footprint footprint_of(pid_t pid);

/* Memory may wander by a little. Under AddressSanitizer it grows anyway, and the leak check tells.
 */
void expect_no_growth(pid_t pid, struct footprint earlier);

/* Writes up to `most`, and returns how many there are. */
int find_children(pid_t parent, pid_t *children, int most);
#define count_children(parent) find_children(parent, NULL, 0)
