/* Keeps a worker from files that it does not need, the cluster key above all. */
#pragma once

#include "daemon/common/board.h"

/* Drops capabilities and, where the kernel has Landlock, leaves only libraries, devices and the
 * system's description of itself. Call it before there are threads. Sets *enforced. */
sbn_status confine_files(const struct assignment *assignment, bool *enforced,
                         struct sbn_error *error);
