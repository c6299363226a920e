/* /healthz, /readyz and /metrics. They are answered by the daemon's one loop, so an answer shows
 * that it turns. */
#pragma once

#include "daemon/syncbnd/server.h"

struct http {
    struct server *server;
    struct MHD_Daemon *daemon; /* NULL unless it is open */
    struct visitor *visitors;  /* the oldest first */
    uv_poll_t watch;
    uv_timer_t timer;
};

/* Does nothing unless the configuration has [http]. */
sbn_status http_open(struct http *http, struct server *server, struct sbn_error *error);

/* `http` must last until the loop ends. */
void http_close(struct http *http);
