#include "daemon/worker/partial.h"

#include "proto/merge.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

size_t partial_size(const struct partial *partial)
{
    const struct sbn_header *header = &partial->header;
    return sizeof *partial + sbn_array_offset(header->channels, header->arrays) * sizeof(double);
}

bool partial_is_valid(const struct partial *partial)
{
    return sbn_header_is_valid(&partial->header) && partial->header.arrays <= 2;
}

void partial_foresee(struct partial *total, const struct partial *const *parts, int count)
{
    const struct partial *model = parts[0];
    for (int i = 1; i < count && model->header.operation == SBN_OP_SIT_OUT; i++)
        model = parts[i];
    *total = *model;
    total->header.count = 0;
    for (int i = 0; i < count; i++) {
        const struct partial *part = parts[i];
        total->header.arrays = MAX(total->header.arrays, part->header.arrays);
        total->spoiled |=
            part->spoiled || part->rejected != model->rejected ||
            !sbn_headers_agree(&model->header, &part->header) ||
            __builtin_add_overflow(total->header.count, part->header.count, &total->header.count);
    }
    if (total->spoiled)
        total->header = (struct sbn_header){.operation = SBN_OP_SIT_OUT};
}

void partial_merge(struct partial *total, const struct partial *const *parts, int count)
{
    if (total->spoiled)
        return;
    total->header.arrays = 0;
    total->header.count = 0;
    for (int i = 0; i < count; i++)
        sbn_merge_combine(&total->header, total->payload, &parts[i]->header, parts[i]->payload);
}

struct partial *partial_reserve(struct partial_buffer *buffer, size_t size)
{
    if (buffer->room >= size)
        return buffer->partial;
    free(buffer->partial);
    buffer->partial = aligned_alloc(64, size);
    buffer->room = buffer->partial ? size : 0;
    /* The padding between arrays is sent too. */
    return buffer->partial ? memset(buffer->partial, 0, size) : NULL;
}

struct partial *partial_combine(struct partial_buffer *buffer, const struct partial *const *parts,
                                int count)
{
    struct partial start;
    partial_foresee(&start, parts, count);
    struct partial *total = partial_reserve(buffer, partial_size(&start));
    if (total) {
        *total = start;
        partial_merge(total, parts, count);
    }
    return total;
}
