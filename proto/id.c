#include "proto/id.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "syncbn-"
enum { PREFIX_LENGTH = sizeof PREFIX - 1, DIGITS = 32 };

sbn_status sbn_id_create(char id[SBN_ID_MAX], struct sbn_error *error)
{
    uint64_t bits[2];
    if (getentropy(bits, sizeof bits) != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot get random bits for a group id: %m");
    snprintf(id, SBN_ID_MAX, PREFIX "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    return SBN_OK;
}

sbn_status sbn_id_check(const char *id, struct sbn_error *error)
{
    if (id && strncmp(id, PREFIX, PREFIX_LENGTH) == 0 &&
        strspn(id + PREFIX_LENGTH, "0123456789abcdef") == DIGITS && !id[PREFIX_LENGTH + DIGITS])
        return SBN_OK;
    return sbn_fail(error, SBN_ERR_ARGUMENT,
                    "the group id is not \"" PREFIX "\" and %d hexadecimal digits; make one with "
                    "syncbn_new_id or `syncbnctl new-id`",
                    DIGITS);
}

bool sbn_id_equal(const char *a, const char *b)
{
    int difference = 0;
    for (int i = 0; i < PREFIX_LENGTH + DIGITS; i++)
        difference |= a[i] ^ b[i];
    return difference == 0;
}

void sbn_id_name(const char *id, char name[SBN_GROUP_NAME_SIZE])
{
    memcpy(name, id + PREFIX_LENGTH, SBN_GROUP_NAME_SIZE - 1);
    name[SBN_GROUP_NAME_SIZE - 1] = '\0';
}
