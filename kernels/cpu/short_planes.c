#include "kernels/cpu/short_planes.h"

/* With longer planes or fewer images, setting up the columns costs more than it saves. */
enum { MOST_PLANE_BYTES = 192, FEWEST_IMAGES = 16 };

/* Of each image at a time. More would push the tables out of the L1 cache. */
enum { PIECE_BYTES = 4096 };
_Static_assert(PIECE_BYTES / 2 <= SBN_TILE_CHANNELS, "a piece's columns fit a tile");

bool sbn_has_short_planes(const struct sbn_tensors *tensors)
{
    if (tensors->arrangement != SBN_PLANES ||
        tensors->sizes[0] * sbn_dtype_size(tensors->dtype) > MOST_PLANE_BYTES ||
        tensors->sizes[1] < FEWEST_IMAGES)
        return false;
    for (int role = 0; role < SBN_ROLES; role++)
        if (tensors->views[role].data && tensors->views[role].channel_stride != tensors->sizes[0])
            return false;
    return true;
}

int sbn_short_planes_at_once(const struct sbn_tensors *tensors)
{
    /* A power of two keeps each piece on the cache lines' boundaries. */
    int channels = 1;
    while (2 * tensors->sizes[0] * channels * sbn_dtype_size(tensors->dtype) <= PIECE_BYTES)
        channels *= 2;
    return channels;
}

static struct sbn_tensors rows_from(const struct sbn_tensors *tensors, int first)
{
    struct sbn_tensors rows = sbn_slice(tensors, first, sbn_short_planes_at_once(tensors));
    rows.arrangement = SBN_ROWS;
    rows.channels *= (int)tensors->sizes[0];
    rows.count = rows.sizes[0] = tensors->sizes[1];
    rows.sizes[1] = 1;
    for (int role = 0; role < SBN_ROLES; role++) {
        rows.views[role].channel_stride = 1;
        rows.views[role].strides[0] = rows.views[role].strides[1];
    }
    return rows;
}

void sbn_reduce_short_planes(const struct sbn_cpu_kernels *kernels,
                             const struct sbn_tensors *tensors, const double *center, double *sum,
                             double *dot)
{
    const int length = (int)tensors->sizes[0];
    double centers[SBN_TILE_CHANNELS], sums[SBN_TILE_CHANNELS], dots[SBN_TILE_CHANNELS];
    for (int first = 0; first < tensors->channels; first += sbn_short_planes_at_once(tensors)) {
        struct sbn_tensors rows = rows_from(tensors, first);
        memset(sums, 0, rows.channels * sizeof *sums);
        memset(dots, 0, rows.channels * sizeof *dots);
        for (int start = 0, channel = first; start < rows.channels; start += length, channel++)
            for (int column = start; column < start + length; column++)
                centers[column] = center[channel];
        kernels->reduce(&rows, centers, sums, dots);
        for (int start = 0, channel = first; start < rows.channels; start += length, channel++) {
            struct sbn_sums total = {sum[channel], dot[channel]};
            for (int column = start; column < start + length; column++) {
                total.sum += sums[column];
                total.dot += dots[column];
            }
            sum[channel] = total.sum;
            dot[channel] = total.dot;
        }
    }
}

void sbn_transform_short_planes(const struct sbn_cpu_kernels *kernels,
                                const struct sbn_tensors *tensors, const struct sbn_affine *affine,
                                bool relu)
{
    const int length = (int)tensors->sizes[0];
    struct sbn_affine columns[SBN_TILE_CHANNELS];
    for (int first = 0; first < tensors->channels; first += sbn_short_planes_at_once(tensors)) {
        struct sbn_tensors rows = rows_from(tensors, first);
        for (int start = 0, channel = first; start < rows.channels; start += length, channel++)
            for (int column = start; column < start + length; column++)
                columns[column] = affine[channel];
        kernels->transform(&rows, columns, relu);
    }
}
