/* Guards the TCP sockets that UCX opens. It authenticates nobody, and whoever talks to it controls
 * the process. A socket filter would need root, so the worker defines the socket calls itself, and
 * the dynamic linker gives UCX these. Other fabrics never get here, and do not notice. */
#pragma once

#include "daemon/common/epoch.h"

/* Shows the library no address but `own`. With `guarded`, it also lets nobody in. */
void gate_set_up(const struct address *own, bool guarded);

void gate_admit(const struct contact *contacts, int count);

/* Closes the listening sockets for good. */
void gate_close(void);

/* Writes the name of the interface that has the address. */
sbn_status gate_find_interface(char *name, size_t size, struct sbn_error *error);
