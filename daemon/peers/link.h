/* One TCP connection between two daemons: the channel, the greeting and the heartbeat. */
#pragma once

#include "daemon/peers/channel.h"
#include "daemon/peers/greeting.h"

#include <uv.h>

struct link;

enum link_loss {
    LINK_UNREACHED,    /* or never proved the key */
    LINK_INCOMPATIBLE, /* a wrong key, version or transport */
    LINK_BROKEN,
    LINK_SILENT,
};

/* These come from the loop, and never from a call below. After `lost` the link is gone. */
struct link_events {
    void (*greeted)(void *owner, const struct greeting *greeting);
    bool (*frame)(void *owner, struct span frame); /* false if it is malformed */
    void (*silence)(void *owner, uint64_t since);  /* 0 when it has ended */
    void (*lost)(void *owner, enum link_loss loss, const struct sbn_error *why);
};

/* Lasts as long as the links. */
struct link_settings {
    uv_loop_t *loop;
    const uint8_t *key;
    struct greeting greeting;
    const struct link_events *events;
};

/* Both return NULL if memory runs out. `from` may be a wildcard. `name` is for messages. */
struct link *link_dial(const struct link_settings *settings, const struct address *from,
                       const struct address *to, const char *name, void *owner);
struct link *link_accept(const struct link_settings *settings, int socket, void *owner);

/* Only after `greeted`. */
void link_send(struct link *link, const uint8_t *frame, uint32_t size);

struct address link_local_address(const struct link *link);
struct address link_remote_address(const struct link *link);

/* No event follows. */
void link_close(struct link *link);
