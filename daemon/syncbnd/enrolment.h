/* What a daemon keeps in a rank's segment for its successor. It checks all that it reads back. */
#pragma once

#include "daemon/peers/directory.h"

/* The membership is zeros if there is none yet. */
sbn_status enrolment_read(int segment, struct sbn_identity *identity,
                          struct sbn_membership *membership, struct sbn_error *error);

/* Returns false if there is none for a group of `size`. */
bool enrolment_read_directory(int segment, const struct sbn_membership *membership, int size,
                              struct directory *directory);

sbn_status enrolment_write(int segment, const uint8_t *roster, uint32_t epoch,
                           const struct directory *directory, struct sbn_error *error);
