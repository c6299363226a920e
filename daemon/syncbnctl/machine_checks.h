/* The checks of `syncbnctl doctor` that read the kernel's settings. They follow checks.h. */
#pragma once

#include "daemon/syncbnctl/checks.h"

/* On the PCI bus, whatever the state of its driver. */
bool has_nvidia_gpu(void);

/* Such as "an AMD GPU", or NULL. */
const char *find_other_accelerator(void);

/* Whatever is wrong here is only a concern, since groups fall back to TCP. */
bool check_fabric(const struct settings *settings, struct sbn_error *finding);

bool check_sandbox(const struct settings *settings, struct sbn_error *finding);
bool check_limits(const struct settings *settings, struct sbn_error *finding);
bool check_cores(const struct settings *settings, struct sbn_error *finding);
