/* The checks of `syncbnctl doctor` that do what a job would do. They follow checks.h. */
#pragma once

#include "daemon/syncbnctl/checks.h"

/* True if no socket is named and the service does not answer, and then `why` is set. */
bool job_needs_private_daemon(const struct settings *settings, struct sbn_error *why);

/* The names and values of syncbn's variables. The daemon and the kernels check their own. */
bool check_variables(const struct settings *settings, struct sbn_error *finding);

/* With settings->is_private. */
bool check_private_exchange(const struct settings *settings, struct sbn_error *finding);

/* An exchange through the daemon that a job would use. */
bool check_job_daemon(const struct settings *settings, struct sbn_error *finding);

bool check_cpu_kernels(const struct settings *settings, struct sbn_error *finding);

/* The driver and the library, and with settings->gpu a layer on each visible GPU. */
bool check_gpu_kernels(const struct settings *settings, struct sbn_error *finding);
