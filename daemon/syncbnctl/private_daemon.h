/* A daemon for one job. It stops, and removes its files, when this process ends in any way. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

struct private_daemon {
    pid_t pid;
    int lifeline;
    char socket[PATH_MAX];
};

/* Returns once the daemon listens. Logs why it failed. */
bool private_daemon_start(struct private_daemon *daemon);

void private_daemon_stop(struct private_daemon *daemon);
