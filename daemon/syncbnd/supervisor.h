/* The daemon's dealings with systemd. Without it they do nothing. */
#pragma once

#include "proto/status.h"

#include <sys/un.h>
#include <uv.h>

struct supervisor {
    int socket; /* the listening socket that systemd holds too, or -1 */
    struct sockaddr_un address;
    uv_timer_t watchdog;
};

sbn_status supervisor_find_socket(struct supervisor *supervisor, struct sbn_error *error);

/* The watchdog is fed from the loop, so it bites only if the loop itself stands still. */
void supervisor_tell_ready(struct supervisor *supervisor, uv_loop_t *loop);
void supervisor_tell_stopping(struct supervisor *supervisor);

/* The service's configuration file, if this is the service and there is one. Otherwise NULL. */
const char *supervisor_config_path(void);
