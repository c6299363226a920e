#include "kernels/cpu/strided.h"

#include "kernels/cpu/mask.h"

#include <sys/param.h>

/* Wide enough each way to use whole cache lines, whichever way a tensor lies. */
enum { BLOCK_CHANNELS = 16, BLOCK_BYTES = 4096, MOST_POSITIONS = BLOCK_BYTES / BLOCK_CHANNELS / 2 };

struct block {
    const struct sbn_tensors *whole;
    int first_channel;
    int64_t next_position;
    int64_t offsets[SBN_ROLES][MOST_POSITIONS];
    struct sbn_tensors *planes; /* the copy that the kernel sees */
    double storage[SBN_ROLES][BLOCK_BYTES / sizeof(double)];
    uint8_t mask[MOST_POSITIONS];
};

/* Divides only where the innermost axis starts again. */
static void find_offsets(const struct sbn_tensors *whole, enum sbn_role role, int64_t first,
                         int64_t count, int64_t *offsets)
{
    for (int64_t i = 0; i < count;) {
        int64_t end = MIN(count, i + whole->sizes[0] - (first + i) % whole->sizes[0]);
        for (int64_t offset = sbn_offset(whole, role, first + i); i < end; i++) {
            offsets[i] = offset;
            offset += whole->views[role].strides[0];
        }
    }
}

/* Moves through the channels, and then on to the next positions. */
static bool advance(struct block *block)
{
    const struct sbn_tensors *whole = block->whole;
    struct sbn_tensors *planes = block->planes;
    block->first_channel += BLOCK_CHANNELS;
    if (block->first_channel >= whole->channels) {
        int64_t count = MIN(whole->count - block->next_position,
                            BLOCK_BYTES / BLOCK_CHANNELS / sbn_dtype_size(whole->dtype));
        if (count == 0)
            return false;
        planes->count = planes->sizes[0] = count;
        for (int role = 0; role < SBN_ROLES; role++) {
            if (!whole->views[role].data)
                continue;
            planes->views[role] = (struct sbn_view){block->storage[role], count, {1, 1}};
            find_offsets(whole, role, block->next_position, count, block->offsets[role]);
        }
        if (whole->mask.data) {
            planes->mask = (struct sbn_view){block->mask, 0, {1, 1}};
            for (int64_t i = 0; i < count; i++)
                block->mask[i] = sbn_is_valid(whole, block->next_position + i);
        }
        block->next_position += count;
        block->first_channel = 0;
    }
    planes->channels = (int)MIN(whole->channels - block->first_channel, BLOCK_CHANNELS);
    return true;
}

static void start(struct block *block, const struct sbn_tensors *whole, struct sbn_tensors *planes)
{
    block->whole = whole;
    block->planes = planes;
    block->first_channel = whole->channels;
    block->next_position = 0;
    *planes = (struct sbn_tensors){
        .dtype = whole->dtype, .arrangement = SBN_PLANES, .axes = 2, .sizes = {0, 1}};
}

static inline __attribute__((always_inline)) void copy_sized(struct block *block,
                                                             enum sbn_role role, int size)
{
    const struct sbn_view *view = &block->whole->views[role];
    const int64_t *offsets = block->offsets[role];
    const int64_t count = block->planes->count;
    char *packed = (char *)block->storage[role];
    for (int c = 0; c < block->planes->channels; c++, packed += count * size) {
        char *channel =
            (char *)view->data + (block->first_channel + c) * view->channel_stride * size;
        if (role >= SBN_RESULT)
            for (int64_t i = 0; i < count; i++)
                memcpy(channel + offsets[i] * size, packed + i * size, size);
        else
            for (int64_t i = 0; i < count; i++)
                memcpy(packed + i * size, channel + offsets[i] * size, size);
    }
}

/* Inputs are copied into the block, and outputs out of it. */
static void copy(struct block *block, enum sbn_role first, enum sbn_role last)
{
    int size = sbn_dtype_size(block->whole->dtype);
    for (enum sbn_role role = first; role <= last; role++) {
        if (!block->whole->views[role].data)
            continue;
        if (size == 2)
            copy_sized(block, role, 2);
        else if (size == 4)
            copy_sized(block, role, 4);
        else
            copy_sized(block, role, 8);
    }
}

void sbn_run_strided(sbn_cpu_kernel *kernel, const struct sbn_tile *tile)
{
    struct sbn_tile part = *tile;
    struct block block;
    for (start(&block, &tile->tensors, &part.tensors); advance(&block);) {
        part.first_entry = tile->first_entry + block.first_channel;
        if (tile->sum) {
            part.sum = tile->sum + block.first_channel;
            part.dot = tile->dot + block.first_channel;
        }
        copy(&block, SBN_X, SBN_FORK);
        sbn_run_planes(kernel, &part);
        copy(&block, SBN_RESULT, SBN_GATED);
    }
}
