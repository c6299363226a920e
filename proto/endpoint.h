/* The daemon's socket, as its clients find and use it. */
#pragma once

#include "proto/message.h"

#include <sys/un.h>

#define SBN_DEFAULT_SOCKET "/run/syncbn/syncbnd.sock"

struct sbn_endpoint {
    struct sockaddr_un address;
    int socket; /* -1 while closed */
};

/* `chosen` if it is not NULL, then SYNCBN_SOCKET, then the default. */
const char *sbn_socket_path(const char *chosen);

sbn_status sbn_socket_address(const char *path, struct sockaddr_un *address,
                              struct sbn_error *error);

/* Every failure below names the socket. Deadlines are on the monotonic clock. */
sbn_status sbn_endpoint_connect(struct sbn_endpoint *endpoint, const char *path, uint64_t deadline,
                                struct sbn_error *error);

sbn_status sbn_endpoint_send(const struct sbn_endpoint *endpoint, enum sbn_message_type type,
                             const void *body, const int *descriptors, size_t descriptor_count,
                             struct sbn_error *error);

/* Waits for a message of type `expected`. A failure message becomes this call's failure. */
sbn_status sbn_endpoint_await(const struct sbn_endpoint *endpoint, enum sbn_message_type expected,
                              uint64_t deadline, struct sbn_message *message,
                              struct sbn_error *error);

void sbn_endpoint_close(struct sbn_endpoint *endpoint);
