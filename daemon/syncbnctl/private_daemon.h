/* A daemon for one job. It stops, and removes its files, when this process ends in any way. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

struct private_daemon {
    pid_t pid; /* 0 if it could not be started */
    int lifeline;
    char socket[PATH_MAX];
};

/* Start it from zeros. Returns once the daemon listens. Logs why it failed. */
bool private_daemon_start(struct private_daemon *daemon);

/* If it has died, starts another on the same socket, where the ranks will find it. */
void private_daemon_revive(struct private_daemon *daemon);

void private_daemon_stop(struct private_daemon *daemon);
