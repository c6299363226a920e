/* syncbnctl's commands. Each returns the exit status. */
#pragma once

#include <stdbool.h>

enum { EXIT_USAGE = 64, EXIT_DOWN = 2 };

struct settings {
    const char *socket; /* NULL: as the client library chooses */
    const char *coordinator;
    double timeout;
    bool json;
    int ranks;
    char **command; /* the arguments */
};

int command_run(const struct settings *settings);
int command_new_id(const struct settings *settings);
int command_keygen(const struct settings *settings);
int command_health(const struct settings *settings);
int command_status(const struct settings *settings);
