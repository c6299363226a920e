/* syncbnctl's commands. Each returns the exit status. */
#pragma once

#include "daemon/common/common.h"

#include <sysexits.h>

enum { EXIT_DEGRADED = 1, EXIT_DOWN = 2 };

struct settings {
    const char *socket; /* NULL: as the client library chooses */
    const char *coordinator, *peer;
    double timeout, gpu_timeout, interval;
    bool json, gpu;
    bool is_private; /* doctor has found that a job would start its own daemon */
    int number;      /* of ranks, or of frames */
    char **command;  /* the arguments */
};

static inline bool is_socket_named(const struct settings *settings)
{
    return settings->socket || sbn_variable("SYNCBN_SOCKET");
}

static inline uint64_t command_deadline(const struct settings *settings)
{
    return sbn_now() + (uint64_t)(settings->timeout * (double)SBN_SECOND);
}

int command_run(const struct settings *settings);
int command_new_id(const struct settings *settings);
int command_keygen(const struct settings *settings);
int command_health(const struct settings *settings);
int command_doctor(const struct settings *settings);
int command_keep(const struct settings *settings);
int command_respond(const struct settings *settings);
int command_status(const struct settings *settings);
int command_top(const struct settings *settings);
