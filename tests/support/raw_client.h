/* A client that speaks the protocol by hand, to say what the library never would. */
#pragma once

#include "proto/endpoint.h"
#include "proto/segment.h"

struct raw_client {
    struct sbn_endpoint daemon;
    struct sbn_segment *segment;
    int segment_file, doorbell;
    struct sbn_error error;
};

/* Connects to SYNCBN_SOCKET, and makes a segment. */
void raw_connect(struct raw_client *client);

struct sbn_join raw_request(const char *id, int rank, int size);

/* Both leave a failure's sentence in `error`. */
sbn_status raw_await(struct raw_client *client, enum sbn_message_type expected,
                     struct sbn_message *message);
sbn_status raw_join(struct raw_client *client, const char *id, int rank, int size);

/* Posts `header` as the next exchange, and returns its number. */
uint64_t raw_post(struct raw_client *client, const struct sbn_header *header);

/* Also waits. Returns whether a reply came. */
bool raw_exchange(struct raw_client *client, const struct sbn_header *header);

void raw_close(struct raw_client *client);
