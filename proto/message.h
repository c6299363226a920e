/* Control messages between a client and the daemon: one SOCK_SEQPACKET packet each. */
#pragma once

#include "proto/status.h"

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>

enum { SBN_MESSAGE_MAGIC = 0x4e425953, SBN_PROTOCOL_VERSION = 1, SBN_MAX_DESCRIPTORS = 2 };

enum sbn_message_type {
    /* To the client. The envelope and this message are the same in every version, so that any
     * client can read why it was turned away. */
    SBN_MESSAGE_FAILURE = 1,
    SBN_MESSAGE_JOIN,   /* to the daemon, with the segment and, if the kernel has them, a pidfd */
    SBN_MESSAGE_JOINED, /* to the client, with the worker's doorbell */
    SBN_MESSAGE_LEAVE,  /* to the daemon, which hangs up once it has taken note */
    SBN_MESSAGE_STATUS, /* to the daemon */
    SBN_MESSAGE_REPORT, /* to the client, with a file that holds the status as JSON */
};

struct sbn_envelope {
    uint32_t magic;
    uint16_t version;
    uint16_t type;
};

struct sbn_join {
    char id[SBN_ID_MAX];
    int32_t rank;
    int32_t size;
    uint64_t timeout_ns;
};

static_assert(sizeof(struct sbn_envelope) == 8, "wire format");
static_assert(sizeof(struct sbn_join) == 272, "wire format");
static_assert(sizeof(struct sbn_error) == 2052, "wire format");

/* A message as received. The receiver owns the descriptors; absent ones are -1. */
struct sbn_message {
    enum sbn_message_type type;
    union {
        struct sbn_join join;
        struct sbn_error failure;
    } body;
    int descriptors[SBN_MAX_DESCRIPTORS];
};

enum sbn_receipt { SBN_RECEIVED, SBN_NOTHING_YET, SBN_HUNG_UP, SBN_UNREADABLE };

/* Never blocks. `body` is the type's own, or NULL where it has none. On failure, see errno. */
bool sbn_message_send(int socket, enum sbn_message_type type, const void *body,
                      const int *descriptors, size_t descriptor_count);

/* Never blocks. A received message has the length and the descriptors that its type calls for.
 * For SBN_UNREADABLE, `error` says what was wrong. */
enum sbn_receipt sbn_message_receive(int socket, struct sbn_message *message,
                                     struct sbn_error *error);

void sbn_message_close_descriptors(struct sbn_message *message);

/* The checks that client and daemon both make of a join. */
sbn_status sbn_join_check(const struct sbn_join *join, struct sbn_error *error);
