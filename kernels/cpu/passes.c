#include "kernels/cpu/passes.h"

#include "kernels/cpu/short_planes.h"
#include "kernels/cpu/strided.h"

enum route { DIRECT, AS_ROWS, THROUGH_BLOCKS };

static enum route route_of(const struct sbn_cpu_kernels *kernels, const struct sbn_tensors *tensors)
{
    if (kernels == &sbn_reference_kernels)
        return DIRECT;
    if (tensors->arrangement == SBN_STRIDED)
        return THROUGH_BLOCKS;
    return sbn_has_short_planes(tensors) ? AS_ROWS : DIRECT;
}

static void reduce(const struct sbn_cpu_kernels *kernels, struct sbn_tensors *tile,
                   const double *center, double *sum, double *dot)
{
    memset(sum, 0, tile->channels * sizeof *sum);
    memset(dot, 0, tile->channels * sizeof *dot);
    tile->views[SBN_RESULT].data = NULL;
    tile->views[SBN_GATED].data = NULL;
    if (tile->count == 0)
        return;
    enum route route = route_of(kernels, tile);
    if (route == THROUGH_BLOCKS)
        sbn_reduce_strided(kernels, tile, center, sum, dot);
    else if (route == AS_ROWS)
        sbn_reduce_short_planes(kernels, tile, center, sum, dot);
    else
        kernels->reduce(tile, center, sum, dot);
}

void sbn_cpu_moments(const struct sbn_cpu_kernels *kernels, const struct sbn_layer *layer,
                     double *sum, double *sumsq, double *shift)
{
    struct sbn_probes probes = sbn_choose_probes(&layer->tensors);
    for (int first = 0; first < layer->tensors.channels; first += SBN_TILE_CHANNELS) {
        struct sbn_tensors tile = sbn_slice(&layer->tensors, first, SBN_TILE_CHANNELS);
        tile.views[SBN_ADDEND].data = NULL;
        for (int c = 0; c < tile.channels; c++)
            shift[first + c] = sbn_shift(&tile, &probes, c);
        reduce(kernels, &tile, shift + first, sum + first, sumsq + first);
    }
}

void sbn_cpu_backward_sums(const struct sbn_cpu_kernels *kernels, const struct sbn_layer *layer,
                           double *sum, double *dot)
{
    for (int first = 0; first < layer->tensors.channels; first += SBN_TILE_CHANNELS) {
        struct sbn_tensors tile = sbn_slice(&layer->tensors, first, SBN_TILE_CHANNELS);
        double mean[SBN_TILE_CHANNELS], unshared[2][SBN_TILE_CHANNELS];
        double *tile_sum = sum ? sum + first : unshared[0];
        double *tile_dot = dot ? dot + first : unshared[1];
        for (int c = 0; c < tile.channels; c++)
            mean[c] = sbn_mean(layer, first + c);
        reduce(kernels, &tile, mean, tile_sum, tile_dot);
        for (int c = 0; c < tile.channels; c++)
            sbn_store_parameter_gradients(layer, first + c,
                                          (struct sbn_sums){tile_sum[c], tile_dot[c]});
    }
}

void sbn_cpu_transform(const struct sbn_cpu_kernels *kernels, const struct sbn_layer *layer,
                       const double *total_sum, const double *total_dot, uint64_t total_count)
{
    if (!sbn_needs_transform(layer))
        return;
    double per_value = total_count ? 1 / (double)total_count : 0;
    for (int first = 0; first < layer->tensors.channels; first += SBN_TILE_CHANNELS) {
        struct sbn_tensors tile = sbn_slice(&layer->tensors, first, SBN_TILE_CHANNELS);
        struct sbn_affine affine[SBN_TILE_CHANNELS];
        for (int c = 0; c < tile.channels; c++) {
            struct sbn_sums means = {0, 0};
            if (total_count)
                means = (struct sbn_sums){total_sum[first + c] * per_value,
                                          total_dot[first + c] * per_value};
            affine[c] = sbn_affine_of(layer, first + c, means);
        }
        if (!sbn_transform_reads_x(layer))
            tile.views[SBN_X].data = NULL;
        enum route route = route_of(kernels, &tile);
        if (route == THROUGH_BLOCKS)
            sbn_transform_strided(kernels, &tile, affine, layer->relu);
        else if (route == AS_ROWS)
            sbn_transform_short_planes(kernels, &tile, affine, layer->relu);
        else
            kernels->transform(&tile, affine, layer->relu);
    }
}
