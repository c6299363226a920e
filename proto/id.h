/* Group ids: "syncbn-" and 32 hexadecimal digits. Whoever knows an id may join its group. */
#pragma once

#include "proto/status.h"

#include <stdbool.h>

enum { SBN_GROUP_NAME_SIZE = 9 };

sbn_status sbn_id_create(char id[SBN_ID_MAX], struct sbn_error *error);

/* A failure never quotes the id. */
sbn_status sbn_id_check(const char *id, struct sbn_error *error);

/* For checked ids. Takes the same time wherever they differ. */
bool sbn_id_equal(const char *a, const char *b);

/* The part of a checked id that logs and probes may show. */
void sbn_id_name(const char *id, char name[SBN_GROUP_NAME_SIZE]);
