/* A network of hosts that the test makes for itself, in namespaces: each has its own name and an
 * eth0 on one bridge. The test's own process moves to the bridge, so nothing here touches the
 * machine's network, and all of it ends with the process.
 *
 * Host n is "node-n", at 10.77.0.(n+1) and fd77::(n+1). That is not its interface's first IPv4
 * address, which is 10.77.0.(n+101). The bridge is at 10.77.0.254. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_HOSTS = 16 };

/* Once, before there are threads. Without root it uses a user namespace. Returns false, and says
 * why, where the system allows neither. */
bool switch_create(int hosts);

/* Moves this process to a host. */
void switch_enter(int host);

/* The same for another program: a command line to put before its own. */
const char *switch_entrance(int host, char *out, size_t size);

/* Runs a shell script on a host, which must succeed. In it, $n is the host's number plus 1. */
void switch_run(int host, const char *script);

/* Packets to and from a host that is cut off just vanish. */
void switch_cut(int host, bool cut);

/* What the host has put on its link. */
uint64_t switch_bytes_from(int host);
