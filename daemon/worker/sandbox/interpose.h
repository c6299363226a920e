/* Guards the TCP sockets that UCX opens. It authenticates nobody, and whoever talks to it controls
 * the process. A socket filter would need root, so the worker defines the socket calls itself, and
 * the dynamic linker gives UCX these. Other fabrics never get here, and do not notice.
 *
 * It also shows the libraries the node's one address, on an interface that they accept. */
#pragma once

#include "daemon/protocol/protocol.h"

#include <dlfcn.h>

/* The library's function that the worker's of the same name hides. */
#define ORIGINAL(function) (__extension__(__typeof__(&(function))) dlsym(RTLD_NEXT, #function))

/* Shows the library no address but `own`. For UCX it also lets nobody in, as `mode` says. */
void interpose_set_up(const struct address *own, bool is_ucx, enum sandbox_mode mode);

/* For when UCX has listed its TCP devices, since it reads RoCE ports' netmasks afterwards. The own
 * interface still shows only `own`, because TCP listens on an interface's first address. */
void interpose_show_other_interfaces(void);

void interpose_admit(const struct remote_worker *remotes, int count);

/* Closes the listening sockets for good. */
void interpose_close(void);

/* Whether the interface has `own`, in that family. If so, writes it to `address`, unless NULL. */
bool interpose_find_address(const char *interface, int family, struct sockaddr *address);

/* Writes the name of an interface on which the library finds `own`. */
sbn_status interpose_find_interface(char *name, size_t size, struct sbn_error *error);
