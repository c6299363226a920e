/* The configuration file. */
#pragma once

#include "daemon/peers/network.h"

#include <linux/limits.h>
#include <sched.h>

struct limits {
    uint64_t connections, groups, memory; /* for each user */
};

struct config {
    bool clustered;
    struct cluster cluster;
    char key_file[PATH_MAX]; /* resolved */
    char nccl_library[PATH_MAX];
    struct address http;   /* the port is 0 for none */
    cpu_set_t worker_cpus; /* empty for the daemon's own */
    struct limits limits;
};

/* `path` may be NULL, for the defaults. It reads the key, and looks up the address to listen on. */
sbn_status config_load(struct config *config, const char *path, struct sbn_error *error);

/* The settings in effect, as a file. */
void config_print(const struct config *config);
