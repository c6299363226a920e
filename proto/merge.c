#include "proto/merge.h"

#include "proto/util/vectors.h"

#include <math.h>
#include <string.h>

/* The second array of unfinished moments. */
enum { DEVIATIONS = 1 };

/* For arrays that are left out. Not const, which would put it in the binary. */
static double zeros[SBN_MAX_CHANNELS];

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

/* The update of Chan, Golub and LeVeque. */
INLINE void absorb(double *mean, double *deviations, struct sbn_moments part, double share,
                   double weight)
{
    double distance = part.mean - *mean;
    *mean += distance * share;
    *deviations += part.deviations + distance * distance * weight;
}

/* The first part is copied, not merged with an empty total, whose distance from it could overflow
 * when squared. */
INLINE void add_moments(size_t channels, double *restrict mean, double *restrict deviations,
                        double count_so_far, const double *sum, const double *sumsq,
                        const double *shift, double count)
{
    double per_value = 1 / count;
    double share = count / (count_so_far + count);
    double weight = count_so_far * share;
    if (count_so_far == 0) {
        for (size_t c = 0; c < channels; c++) {
            struct sbn_moments part = sbn_center(sum[c], sumsq[c], shift[c], per_value);
            mean[c] = part.mean;
            deviations[c] = part.deviations;
        }
        return;
    }
    for (size_t c = 0; c < channels; c++)
        absorb(&mean[c], &deviations[c], sbn_center(sum[c], sumsq[c], shift[c], per_value), share,
               weight);
}

INLINE void combine_moments(size_t channels, double *restrict mean, double *restrict deviations,
                            double count_so_far, const double *part_mean,
                            const double *part_deviations, double count)
{
    double share = count / (count_so_far + count);
    double weight = count_so_far * share;
    for (size_t c = 0; c < channels; c++)
        absorb(&mean[c], &deviations[c], (struct sbn_moments){part_mean[c], part_deviations[c]},
               share, weight);
}

/* The top bit says that it is not finite: adding one to an exponent of all ones carries into it. */
INLINE uint64_t exponent_carry(double value)
{
    return (sbn_bits_of(value) & UINT64_C(0x7ff) << 52) + (UINT64_C(1) << 52);
}

INLINE bool is_all_finite(size_t channels, const double *values)
{
    uint64_t carries = 0;
    for (size_t c = 0; c < channels; c++)
        carries |= exponent_carry(values[c]);
    return !(carries >> 63);
}

/* `invstd` comes in holding the deviations. Returns whether those and the means are finite. */
INLINE bool finish_moments(size_t channels, double *restrict mean, double *restrict invstd,
                           double *restrict variance, double count, double eps)
{
    static_assert((int)DEVIATIONS == (int)SBN_INVSTD, "they share a place");
    uint64_t carries = 0;
    for (size_t c = 0; c < channels; c++) {
        variance[c] = invstd[c] / count;
        mean[c] = sbn_with_one_nan(mean[c]);
        invstd[c] = sbn_invstd_of(mean[c], variance[c], eps);
        carries |= exponent_carry(sbn_poison_of(variance[c], mean[c]));
    }
    return !(carries >> 63);
}

INLINE void add_array(size_t channels, double *restrict total, const double *part)
{
    for (size_t c = 0; c < channels; c++)
        total[c] += part[c];
}

void sbn_merge_begin(struct sbn_header *total, const struct sbn_header *request)
{
    memcpy(total, request, sbn_header_size(request));
    total->arrays = 0;
    total->count = 0;
}

INLINE void merge_moments(struct sbn_header *total, double *payload,
                          const struct sbn_header *request, const double *sums)
{
    uint32_t channels = request->channels;
    add_moments(channels, payload, payload + sbn_array_offset(channels, DEVIATIONS),
                (double)total->count, sums, sums + sbn_array_offset(channels, SBN_SUMSQ),
                request->arrays > SBN_SHIFT ? sums + sbn_array_offset(channels, SBN_SHIFT) : zeros,
                (double)request->count);
    total->arrays = 2;
}

INLINE void merge_arrays(struct sbn_header *total, double *payload, const struct sbn_header *part,
                         const double *part_payload)
{
    for (uint32_t array = 0; array < part->arrays; array++) {
        size_t at = sbn_array_offset(part->channels, array);
        if (array < total->arrays)
            add_array(part->channels, payload + at, part_payload + at);
        else
            memcpy(payload + at, part_payload + at, part->channels * sizeof *payload);
    }
    if (total->arrays < part->arrays)
        total->arrays = part->arrays;
}

INLINE void add(struct sbn_header *total, double *payload, const struct sbn_header *request,
                const double *request_payload)
{
    if (request->operation == SBN_OP_SUMS)
        merge_arrays(total, payload, request, request_payload);
    else if (request->count > 0)
        merge_moments(total, payload, request, request_payload);
    total->count += request->count;
    total->wants_backward |= request->wants_backward;
}

/* One channel of a request in words. For sums, the members are the sum and the dot product. */
INLINE struct sbn_moments decode(const uint64_t *words, size_t c, double count,
                                 enum sbn_operation operation, enum sbn_encoding encoding)
{
    if (encoding == SBN_ENCODE_DOUBLES)
        return (struct sbn_moments){sbn_decode_double(words[2 * c]),
                                    sbn_decode_double(words[2 * c + 1])};
    if (operation == SBN_OP_SUMS)
        return (struct sbn_moments){sbn_decode_sum(words[c]), sbn_decode_dot(words[c])};
    return sbn_decode_moments(words[c], count, encoding);
}

static bool adds_nothing(const struct sbn_header *request)
{
    return request->operation == SBN_OP_SUMS ? request->arrays == 0 : request->count == 0;
}

/* `first` and `second` are the total's two arrays. */
INLINE void add_encoded(const struct sbn_header *total, double *restrict first,
                        double *restrict second, const struct sbn_header *request,
                        const uint64_t *restrict words, size_t channels, enum sbn_encoding encoding)
{
    const double count = (double)request->count, count_so_far = (double)total->count;
    const double share = count / (count_so_far + count), weight = count_so_far * share;
    if (request->operation == SBN_OP_SUMS) {
        if (total->arrays <= SBN_SUM)
            memset(first, 0, channels * sizeof *first);
        if (total->arrays <= SBN_DOT)
            memset(second, 0, channels * sizeof *second);
        for (size_t c = 0; c < channels; c++) {
            struct sbn_moments sums = decode(words, c, count, SBN_OP_SUMS, encoding);
            first[c] += sums.mean;
            second[c] += sums.deviations;
        }
    } else if (total->count == 0) {
        for (size_t c = 0; c < channels; c++) {
            struct sbn_moments part = decode(words, c, count, SBN_OP_MOMENTS, encoding);
            first[c] = part.mean;
            second[c] = part.deviations;
        }
    } else {
        for (size_t c = 0; c < channels; c++)
            absorb(&first[c], &second[c], decode(words, c, count, SBN_OP_MOMENTS, encoding), share,
                   weight);
    }
}

INLINE void add_words(struct sbn_header *total, double *payload, const struct sbn_header *request,
                      const struct sbn_word_range *range)
{
    const size_t channels = adds_nothing(request) ? 0 : range->end - range->first;
    const uint64_t *words = range->words + range->first * sbn_words_per_channel(range->encoding);
    double *first = payload + range->first, *second = first + sbn_array_offset(total->channels, 1);
    if (range->encoding == SBN_ENCODE_DOUBLES)
        add_encoded(total, first, second, request, words, channels, SBN_ENCODE_DOUBLES);
    else if (range->encoding == SBN_ENCODE_FLOAT16)
        add_encoded(total, first, second, request, words, channels, SBN_ENCODE_FLOAT16);
    else
        add_encoded(total, first, second, request, words, channels, SBN_ENCODE_BFLOAT16);
    if (range->end < request->channels)
        return;
    total->arrays = adds_nothing(request) ? total->arrays : 2;
    total->count += request->count;
    total->wants_backward |= request->wants_backward;
}

INLINE void combine(struct sbn_header *total, double *payload, const struct sbn_header *part,
                    const double *part_payload)
{
    size_t second = sbn_array_offset(part->channels, DEVIATIONS);
    if (part->operation == SBN_OP_SUMS || (part->count > 0 && total->count == 0))
        merge_arrays(total, payload, part, part_payload);
    else if (part->count > 0)
        combine_moments(part->channels, payload, payload + second, (double)total->count,
                        part_payload, part_payload + second, (double)part->count);
    total->count += part->count;
    total->wants_backward |= part->wants_backward;
}

INLINE bool finish(struct sbn_header *total, double *payload)
{
    uint32_t channels = total->channels;
    if (total->operation != SBN_OP_MOMENTS) {
        bool is_finite = true;
        for (uint32_t array = 0; array < total->arrays; array++)
            is_finite &= is_all_finite(channels, payload + sbn_array_offset(channels, array));
        return is_finite;
    }
    total->arrays = SBN_MAX_ARRAYS;
    if (total->count == 0)
        memset(payload, 0, sbn_array_offset(channels, SBN_MAX_ARRAYS) * sizeof *payload);
    return finish_moments(channels, payload, payload + sbn_array_offset(channels, SBN_INVSTD),
                          payload + sbn_array_offset(channels, SBN_VARIANCE),
                          total->count ? (double)total->count : 1, total->eps);
}

/* Returns the carries of exponent_carry. */
INLINE uint64_t encode_pair(uint64_t *words, size_t c, double first, double second)
{
    words[2 * c] = sbn_encode_double(first);
    words[2 * c + 1] = sbn_encode_double(second);
    return exponent_carry(first) | exponent_carry(second);
}

INLINE bool encode(const struct sbn_header *total, const double *payload, uint64_t *restrict words)
{
    const size_t channels = total->channels;
    const double *first = total->arrays > 0 ? payload : zeros;
    const double *second =
        total->arrays > 1 ? payload + sbn_array_offset(total->channels, 1) : zeros;
    const double count = total->count ? (double)total->count : 1;
    const double per_value = total->count ? 1 / count : 0;
    uint64_t carries = 0;
    if (total->operation == SBN_OP_MOMENTS)
        for (size_t c = 0; c < channels; c++)
            carries |= encode_pair(words, c, first[c], second[c] / count);
    else
        for (size_t c = 0; c < channels; c++)
            carries |= encode_pair(words, c, first[c] * per_value, second[c] * per_value);
    return !(carries >> 63);
}

struct variant {
    void (*add)(struct sbn_header *, double *, const struct sbn_header *, const double *);
    void (*combine)(struct sbn_header *, double *, const struct sbn_header *, const double *);
    bool (*finish)(struct sbn_header *, double *);
    void (*add_words)(struct sbn_header *, double *, const struct sbn_header *,
                      const struct sbn_word_range *);
    bool (*encode)(const struct sbn_header *, const double *, uint64_t *);
};

/* Wider vectors give the same bits, as each channel is on its own. */
#define DEFINE_VARIANT(name)                                                                       \
    TARGET_##name static void add_##name(struct sbn_header *total, double *payload,                \
                                         const struct sbn_header *part,                            \
                                         const double *part_payload)                               \
    {                                                                                              \
        add(total, payload, part, part_payload);                                                   \
    }                                                                                              \
    TARGET_##name static void combine_##name(struct sbn_header *total, double *payload,            \
                                             const struct sbn_header *part,                        \
                                             const double *part_payload)                           \
    {                                                                                              \
        combine(total, payload, part, part_payload);                                               \
    }                                                                                              \
    TARGET_##name static bool finish_##name(struct sbn_header *total, double *payload)             \
    {                                                                                              \
        return finish(total, payload);                                                             \
    }                                                                                              \
    TARGET_##name static void add_words_##name(struct sbn_header *total, double *payload,          \
                                               const struct sbn_header *part,                      \
                                               const struct sbn_word_range *range)                 \
    {                                                                                              \
        add_words(total, payload, part, range);                                                    \
    }                                                                                              \
    TARGET_##name static bool encode_##name(const struct sbn_header *total, const double *payload, \
                                            uint64_t *words)                                       \
    {                                                                                              \
        return encode(total, payload, words);                                                      \
    }                                                                                              \
    static const struct variant name = {add_##name, combine_##name, finish_##name,                 \
                                        add_words_##name, encode_##name}

#define TARGET_portable
DEFINE_VARIANT(portable);
#ifdef __x86_64__
#define TARGET_avx2 WITH_INSTRUCTIONS("avx2")
DEFINE_VARIANT(avx2);
#define TARGET_avx512 WITH_INSTRUCTIONS("avx512f")
DEFINE_VARIANT(avx512);
#endif

static const struct variant *variant = &portable;

const char *sbn_merge_choose(const char *widest)
{
#ifdef __x86_64__
    bool allows_avx512 = !widest || strcmp(widest, "avx512") == 0;
    if (allows_avx512 && __builtin_cpu_supports("avx512f")) {
        variant = &avx512;
        return "avx512";
    }
    if ((allows_avx512 || strcmp(widest, "avx2") == 0) && __builtin_cpu_supports("avx2")) {
        variant = &avx2;
        return "avx2";
    }
#endif
    variant = &portable;
    return "portable";
}

void sbn_merge_add(struct sbn_header *total, double *payload, const struct sbn_header *request,
                   const double *request_payload)
{
    variant->add(total, payload, request, request_payload);
}

void sbn_merge_combine(struct sbn_header *total, double *payload, const struct sbn_header *part,
                       const double *part_payload)
{
    variant->combine(total, payload, part, part_payload);
}

bool sbn_merge_finish(struct sbn_header *total, double *payload)
{
    return variant->finish(total, payload);
}

void sbn_merge_add_words(struct sbn_header *total, double *payload,
                         const struct sbn_header *request, const struct sbn_word_range *range)
{
    variant->add_words(total, payload, request, range);
}

bool sbn_merge_encode(const struct sbn_header *total, const double *payload, uint64_t *words)
{
    return variant->encode(total, payload, words);
}

int sbn_find_non_finite_word(const struct sbn_header *header, const struct sbn_word_range *range)
{
    for (uint32_t c = range->first; c < range->end && !adds_nothing(header); c++) {
        struct sbn_moments pair = decode(range->words, c, 1, header->operation, range->encoding);
        if (sbn_poison_of(pair.mean, pair.deviations) != 0)
            return (int)c;
    }
    return -1;
}

int sbn_find_non_finite(const struct sbn_header *header, const double *payload)
{
    uint32_t lowest = header->channels;
    for (uint32_t array = 0; array < header->arrays; array++) {
        const double *values = payload + sbn_array_offset(header->channels, array);
        for (uint32_t c = 0; c < lowest; c++)
            lowest = isfinite(values[c]) ? lowest : c;
    }
    return lowest < header->channels ? (int)lowest : -1;
}
