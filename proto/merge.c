#include "proto/merge.h"

#include <math.h>
#include <string.h>

/* Wider vectors give the same bits, as each channel is on its own. */
#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

/* Until the merge finishes, the variance's place holds the sum of squared deviations. */
enum { DEVIATIONS = SBN_VARIANCE };

bool sbn_header_is_valid(const struct sbn_header *header)
{
    if (header->layer_length >= SBN_LAYER_MAX || header->channels > SBN_MAX_CHANNELS)
        return false;
    switch (header->operation) {
    case SBN_OP_MOMENTS:
        return header->channels > 0 && isfinite(header->eps) && header->eps >= 0 &&
               header->arrays <= 3 && (header->count == 0 || header->arrays >= 2);
    case SBN_OP_SUMS:
        return header->channels > 0 && header->eps == 0 && header->arrays <= 2;
    case SBN_OP_SIT_OUT:
        return header->count == 0 && header->arrays == 0;
    default:
        return false;
    }
}

bool sbn_headers_agree(const struct sbn_header *a, const struct sbn_header *b)
{
    if (a->operation == SBN_OP_SIT_OUT || b->operation == SBN_OP_SIT_OUT)
        return true;
    return a->operation == b->operation && a->channels == b->channels && a->eps == b->eps &&
           a->layer_length == b->layer_length && memcmp(a->layer, b->layer, a->layer_length) == 0;
}

struct part {
    double mean, deviations;
};

static inline struct part center(double sum, double sumsq, double shift, double per_value)
{
    double offset = sum * per_value;
    double deviations = sumsq - sum * offset;
    /* Rounding can make it negative. The product keeps an infinity from clamping to zero. */
    double zero = 0 - deviations * 0;
    return (struct part){shift + offset, deviations < 0 ? zero : deviations};
}

/* The update of Chan, Golub and LeVeque. The first part is copied, not merged with an empty total,
 * whose distance from it could overflow when squared. */
WIDEST_VECTORS static void add_moments(size_t channels, double *restrict mean,
                                       double *restrict deviations, double count_so_far,
                                       const double *sum, const double *sumsq, const double *shift,
                                       double count)
{
    double per_value = 1 / count;
    double share = count / (count_so_far + count);
    double weight = count_so_far * share;
    if (count_so_far == 0) {
        for (size_t c = 0; c < channels; c++) {
            struct part part = center(sum[c], sumsq[c], shift[c], per_value);
            mean[c] = part.mean;
            deviations[c] = part.deviations;
        }
        return;
    }
    for (size_t c = 0; c < channels; c++) {
        struct part part = center(sum[c], sumsq[c], shift[c], per_value);
        double distance = part.mean - mean[c];
        mean[c] += distance * share;
        deviations[c] += part.deviations + distance * distance * weight;
    }
}

WIDEST_VECTORS static void finish_moments(size_t channels, const double *restrict mean,
                                          double *restrict invstd, double *restrict variance,
                                          double count, double eps)
{
    for (size_t c = 0; c < channels; c++) {
        variance[c] /= count;
        /* An infinite variance would give a plausible zero. This is NaN then, and otherwise 0. */
        double poison = variance[c] * 0 + mean[c] * 0;
        invstd[c] = 1 / sqrt(variance[c] + eps) + poison;
    }
}

WIDEST_VECTORS static void add_array(size_t channels, double *restrict total, const double *part)
{
    for (size_t c = 0; c < channels; c++)
        total[c] += part[c];
}

void sbn_merge_begin(struct sbn_slot *total, const struct sbn_header *request)
{
    total->header.operation = request->operation;
    total->header.channels = request->channels;
    total->header.eps = request->eps;
    total->header.arrays = 0;
    total->header.layer_length = 0;
    total->header.count = 0;
}

static void merge_moments(struct sbn_slot *total, const struct sbn_header *request,
                          const double *payload)
{
    static double no_shift[SBN_MAX_CHANNELS]; /* not const, which would put it in the binary */
    uint32_t channels = request->channels;
    add_moments(
        channels, sbn_array(total, channels, SBN_MEAN), sbn_array(total, channels, DEVIATIONS),
        (double)total->header.count, payload + sbn_array_offset(channels, SBN_SUM),
        payload + sbn_array_offset(channels, SBN_SUMSQ),
        request->arrays > SBN_SHIFT ? payload + sbn_array_offset(channels, SBN_SHIFT) : no_shift,
        (double)request->count);
}

static void merge_sums(struct sbn_slot *total, const struct sbn_header *request,
                       const double *payload)
{
    uint32_t channels = request->channels;
    for (uint32_t array = 0; array < request->arrays; array++) {
        const double *part = payload + sbn_array_offset(channels, array);
        if (array < total->header.arrays)
            add_array(channels, sbn_array(total, channels, array), part);
        else
            memcpy(sbn_array(total, channels, array), part, channels * sizeof *part);
    }
    if (total->header.arrays < request->arrays)
        total->header.arrays = request->arrays;
}

void sbn_merge_add(struct sbn_slot *total, const struct sbn_header *request, const double *payload)
{
    if (request->operation == SBN_OP_SUMS)
        merge_sums(total, request, payload);
    else if (request->count > 0)
        merge_moments(total, request, payload);
    total->header.count += request->count;
}

void sbn_merge_finish(struct sbn_slot *total)
{
    struct sbn_header *header = &total->header;
    if (header->operation != SBN_OP_MOMENTS)
        return;
    uint32_t channels = header->channels;
    header->arrays = SBN_MAX_ARRAYS;
    if (header->count == 0)
        memset(total->payload, 0, sbn_array_offset(channels, SBN_MAX_ARRAYS) * sizeof(double));
    finish_moments(channels, sbn_array(total, channels, SBN_MEAN),
                   sbn_array(total, channels, SBN_INVSTD), sbn_array(total, channels, SBN_VARIANCE),
                   header->count ? (double)header->count : 1, header->eps);
}
