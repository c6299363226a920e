#include "daemon/syncbnd/enrolment.h"

#include "proto/atomic.h"
#include "proto/segment_file.h"

#include <stdlib.h>
#include <unistd.h>

#define AT(field) offsetof(struct sbn_segment, field)

static bool read_at(int segment, void *bytes, size_t size, off_t offset)
{
    return pread(segment, bytes, size, offset) == (ssize_t)size;
}

sbn_status enrolment_read(int segment, struct sbn_identity *identity,
                          struct sbn_membership *membership, struct sbn_error *error)
{
    if (!read_at(segment, identity, sizeof *identity, AT(identity)) ||
        !read_at(segment, membership, sizeof *membership, AT(membership)))
        return sbn_fail(error, SBN_ERR_SYSTEM, "the daemon cannot read the segment: %m");
    if (!membership->enrolled)
        *membership = (struct sbn_membership){0};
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
    /* A write would take the file's lock, which the rank can hold for as long as it likes. */
    struct sbn_segment *mapped;
    if (sbn_segment_map(segment, &mapped, error))
        return error->status;
    memcpy(mapped->node_of_rank, directory->node_of_rank, directory->size * sizeof(uint16_t));
    memcpy(mapped->directory, directory->encoded.bytes, directory->encoded.size);
    mapped->membership.epoch = epoch;
    mapped->membership.directory_size = directory->encoded.size;
    memcpy(mapped->membership.roster, roster, SBN_ROSTER_SIZE);
    /* Last, since this process may be killed at any instruction. */
    sbn_store(&mapped->membership.enrolled, true);
    sbn_segment_unmap(mapped);
    return SBN_OK;
}
