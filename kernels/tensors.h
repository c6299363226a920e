/* The tensors of one call, reduced to the simplest walk that visits them all together. */
#pragma once

#include "kernels/dtype.h"

/* The dimensions other than the channel. */
enum { SBN_MAX_AXES = 7 };

enum sbn_role {
    SBN_X,
    SBN_ADDEND, /* forward: the residual; backward: the output gradient */
    SBN_GATE,   /* backward through an activation: forward's output or its residual */
    SBN_FORK,   /* backward: a second output gradient, to be added to the first */
    SBN_RESULT, /* forward: the output; backward: the input gradient */
    SBN_GATED,  /* backward: the addend after the activation, which is the residual's gradient */
    SBN_ROLES,
};

enum sbn_arrangement {
    SBN_PLANES,  /* a channel is sizes[1] runs of sizes[0] adjacent values */
    SBN_ROWS,    /* sizes[0] rows of adjacent channels */
    SBN_STRIDED, /* anything else */
};

/* Strides count elements. */
struct sbn_view {
    void *data; /* NULL where the call has no such tensor */
    int64_t channel_stride;
    int64_t strides[SBN_MAX_AXES];
};

struct sbn_tensors {
    enum sbn_dtype dtype;
    enum sbn_arrangement arrangement;
    int channels;
    int axes;
    int64_t count;               /* values a channel */
    int64_t sizes[SBN_MAX_AXES]; /* innermost first */
    struct sbn_view views[SBN_ROLES];
    struct sbn_view mask; /* a byte for each position, 0 at padding; in planes they are adjacent */
};

/* Given everything but the arrangement, with the axes in any order: sorts and fuses the axes and
 * picks the arrangement. At least two axes remain. */
void sbn_arrange(struct sbn_tensors *tensors);

/* For rows: how many to walk as one so that their length is a multiple of `multiple`. It is 1 if
 * the rows do not follow each other without gaps, or if the result would exceed `longest`. */
int sbn_rows_to_fold(const struct sbn_tensors *tensors, int multiple, int longest);

/* Where a channel's value number `position` is, from the channel's first. */
SBN_INLINE int64_t sbn_offset_in(const struct sbn_tensors *tensors, const struct sbn_view *view,
                                 int64_t position)
{
    int64_t offset = 0;
    int axis = 0;
    for (; axis < tensors->axes - 1 && position >= tensors->sizes[axis]; axis++) {
        offset += position % tensors->sizes[axis] * view->strides[axis];
        position /= tensors->sizes[axis];
    }
    return offset + position * view->strides[axis];
}

SBN_INLINE int64_t sbn_offset(const struct sbn_tensors *tensors, enum sbn_role role,
                              int64_t position)
{
    return sbn_offset_in(tensors, &tensors->views[role], position);
}

SBN_INLINE bool sbn_is_valid(const struct sbn_tensors *tensors, int64_t position)
{
    const uint8_t *mask = (const uint8_t *)tensors->mask.data;
    return !mask || mask[sbn_offset_in(tensors, &tensors->mask, position)];
}

/* Whether its bytes are in the order of the positions, without gaps. */
SBN_INLINE bool sbn_has_dense_mask(const struct sbn_tensors *tensors)
{
    const int64_t *strides = tensors->mask.strides;
    return tensors->axes == 2 && strides[0] == 1 &&
           (tensors->sizes[1] == 1 || strides[1] == tensors->sizes[0]);
}

/* Three places in x, as offsets, from which to choose each channel's shift. */
enum { SBN_PROBES = 3 };
struct sbn_probes {
    int64_t offsets[SBN_PROBES];
};

/* They are away from the first and last values, which are an image's corners. With a mask, each
 * moves on to the next valid position, and starts again from the first at the end. */
SBN_INLINE int64_t sbn_probe_position(int64_t count, int probe)
{
    return probe == 0 ? count / 5 : probe == 1 ? count / 2 + count / 7 : count - 1 - count / 11;
}

/* Some position is valid. The host must be able to read the mask, if there is one. */
struct sbn_probes sbn_choose_probes(const struct sbn_tensors *tensors);

/* The shift about which a channel's moments are summed. One of the channel's own values makes the
 * sums of a constant channel exactly zero, and the median of three is never a lone outlier. */
SBN_INLINE double sbn_shift(const struct sbn_tensors *tensors, const struct sbn_probes *probes,
                            int channel)
{
    const struct sbn_view *x = &tensors->views[SBN_X];
    int64_t start = channel * x->channel_stride;
    double a = sbn_get(tensors->dtype, x->data, start + probes->offsets[0]);
    double b = sbn_get(tensors->dtype, x->data, start + probes->offsets[1]);
    double c = sbn_get(tensors->dtype, x->data, start + probes->offsets[2]);
    double low = a < b ? a : b;
    double high = a > b ? a : b;
    double capped = c < high ? c : high;
    return capped > low ? capped : low;
}
