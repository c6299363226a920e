#include "daemon/syncbnd/enrolment.h"

#include <stdlib.h>
#include <unistd.h>

#define AT(field) offsetof(struct sbn_segment, field)

static bool read_at(int segment, void *bytes, size_t size, off_t offset)
{
    return pread(segment, bytes, size, offset) == (ssize_t)size;
}

static bool write_at(int segment, const void *bytes, size_t size, off_t offset)
{
    return pwrite(segment, bytes, size, offset) == (ssize_t)size;
}

sbn_status enrolment_read(int segment, struct sbn_identity *identity,
                          struct sbn_membership *membership, struct sbn_error *error)
{
    if (!read_at(segment, identity, sizeof *identity, AT(identity)) ||
        !read_at(segment, membership, sizeof *membership, AT(membership)))
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon cannot read the segment: %m");
    return SBN_OK;
}

bool enrolment_read_directory(int segment, const struct sbn_membership *membership, int size,
                              struct directory *directory)
{
    uint32_t length = membership->directory_size;
    uint8_t *bytes = length > 0 && length <= SBN_DIRECTORY_MAX ? malloc(length) : NULL;
    bool found = bytes && read_at(segment, bytes, length, AT(directory)) &&
                 directory_decode(directory, (struct span){bytes, length}, size);
    free(bytes);
    return found;
}

sbn_status enrolment_write(int segment, const uint8_t *roster, uint32_t epoch,
                           const struct directory *directory, struct sbn_error *error)
{
    struct sbn_membership membership = {.epoch = epoch, .directory_size = directory->encoded.size};
    memcpy(membership.roster, roster, sizeof membership.roster);
    /* The roster last, since it vouches for the rest. */
    if (!write_at(segment, directory->node_of_rank, directory->size * sizeof(uint16_t),
                  AT(node_of_rank)) ||
        !write_at(segment, directory->encoded.bytes, directory->encoded.size, AT(directory)) ||
        !write_at(segment, &membership, sizeof membership, AT(membership)))
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon cannot write to a rank's segment: %m");
    return SBN_OK;
}
