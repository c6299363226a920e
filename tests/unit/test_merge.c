/* The merge, and what recovery needs of it. */
#include "proto/merge.h"
#include "tests/support/unit.h"

#include <math.h>
#include <sys/param.h>

enum { RANKS = 5, CHANNELS = 37 };

static struct sbn_segment segments[RANKS];
static struct sbn_slot total;

/* From integers and single IEEE operations, so that the inputs are the same everywhere. */
static void post(int rank, uint64_t sequence)
{
    struct sbn_slot *slot = sbn_request_slot(&segments[rank], sequence);
    slot->header = (struct sbn_header){.operation = SBN_OP_MOMENTS,
                                       .channels = CHANNELS,
                                       .arrays = rank % 2 ? 3 : 2,
                                       .count = rank == 2 ? 0 : 7 + 1000 * rank,
                                       .eps = 1e-5};
    for (int c = 0; c < CHANNELS; c++) {
        int n = (int)sequence * 131 + rank * 17 + c;
        sbn_array(slot, CHANNELS, SBN_SUM)[c] = (n * 37 % 101 - 50) / 7.0;
        sbn_array(slot, CHANNELS, SBN_SUMSQ)[c] = (n * 53 % 997 + 100) / 3.0;
        sbn_array(slot, CHANNELS, SBN_SHIFT)[c] = (n * 11 % 89 - 40) / 9.0;
    }
}

static bool merge(uint64_t sequence)
{
    sbn_merge_begin(&total.header, &sbn_request_slot(&segments[0], sequence)->header);
    for (int rank = 0; rank < RANKS; rank++) {
        const struct sbn_slot *slot = sbn_request_slot(&segments[rank], sequence);
        assert_true(sbn_header_is_valid(&slot->header));
        sbn_merge_add(&total.header, total.payload, &slot->header, slot->payload);
    }
    return sbn_merge_finish(&total.header, total.payload);
}

static uint64_t merged_bits(uint64_t sequence)
{
    assert_true(merge(sequence));
    uint64_t hash = total.header.count;
    for (int array = 0; array < SBN_MAX_ARRAYS; array++) {
        for (int c = 0; c < CHANNELS; c++) {
            uint64_t bits;
            memcpy(&bits, &sbn_array(&total, CHANNELS, array)[c], sizeof bits);
            hash = hash * 1000003 + bits;
        }
    }
    return hash;
}

static void post_all(uint64_t sequence)
{
    for (int rank = 0; rank < RANKS; rank++)
        post(rank, sequence);
}

static void choose(const char *vectors)
{
    if (strcmp(sbn_merge_choose(vectors), vectors) != 0)
        SKIP("this machine lacks that instruction set or GPU");
}

/* A job must get the same bits from every release, compiler and processor. */
static void the_bits_never_change(void **state)
{
    choose(*state);
    post_all(1);
    assert_int_equal(merged_bits(1), UINT64_C(0x1ca6aa43ab491422));
}

/* The last channel is past the last whole vector, and the others are in each place of one. */
static void what_is_not_finite_is_noticed_and_stays_in_its_channel(void **state)
{
    static const double poisons[] = {NAN, INFINITY, -INFINITY};
    choose(*state);
    for (int trial = 0; trial < 2 * 2 * 3 * CHANNELS; trial++) {
        int channel = trial % CHANNELS, kind = trial / CHANNELS, array = kind % 2;
        bool is_forward = kind / 2 % 2;
        post_all(1);
        for (int rank = 0; rank < RANKS && !is_forward; rank++)
            sbn_request_slot(&segments[rank], 1)->header =
                (struct sbn_header){.operation = SBN_OP_SUMS, .channels = CHANNELS, .arrays = 2};
        assert_true(merge(1));
        sbn_array(sbn_request_slot(&segments[trial % 2], 1), CHANNELS, array)[channel] =
            poisons[kind / 4];
        assert_false(merge(1));
        const double *result = sbn_array(&total, CHANNELS, is_forward ? SBN_INVSTD : array);
        for (int c = 0; c < CHANNELS; c++)
            assert_int_equal(isfinite(result[c]) != 0, c != channel);
    }
}

/* As a GPU with wide tensors would post the same request. */
static void add_as_words(const struct sbn_slot *slot, uint32_t range_length)
{
    uint64_t words[2 * CHANNELS];
    const struct sbn_header *header = &slot->header;
    for (int c = 0; c < CHANNELS; c++) {
        const double *at = slot->payload + c;
        struct sbn_moments moments =
            sbn_center(at[0], at[sbn_array_offset(CHANNELS, SBN_SUMSQ)],
                       header->arrays > SBN_SHIFT ? at[sbn_array_offset(CHANNELS, SBN_SHIFT)] : 0,
                       1 / (double)header->count);
        words[2 * c] = sbn_encode_double(moments.mean);
        words[2 * c + 1] = sbn_encode_double(moments.deviations);
    }
    struct sbn_word_range range = {words, SBN_ENCODE_DOUBLES, 0, 0};
    for (; range.first < CHANNELS; range.first = range.end) {
        range.end = MIN(range.first + range_length, CHANNELS);
        sbn_merge_add_words(&total.header, total.payload, header, &range);
    }
}

static void words_give_the_same_bits_whoever_posts_them_and_however_they_arrive(void **state)
{
    static struct sbn_slot wanted;
    choose(*state);
    post_all(1);
    assert_true(merge(1));
    wanted = total;
    for (int in_words = 0; in_words < 1 << RANKS; in_words++) {
        sbn_merge_begin(&total.header, &sbn_request_slot(&segments[0], 1)->header);
        for (int rank = 0; rank < RANKS; rank++) {
            const struct sbn_slot *slot = sbn_request_slot(&segments[rank], 1);
            if (in_words >> rank & 1)
                add_as_words(slot, 1 + in_words + rank);
            else
                sbn_merge_add(&total.header, total.payload, &slot->header, slot->payload);
        }
        uint64_t reply[2 * CHANNELS];
        assert_true(sbn_merge_encode(&total.header, total.payload, reply));
        assert_int_equal(total.header.count, wanted.header.count);
        for (int c = 0; c < CHANNELS; c++) {
            double mean = sbn_decode_double(reply[2 * c]);
            double variance = sbn_decode_double(reply[2 * c + 1]);
            assert_true(mean == sbn_array(&wanted, CHANNELS, SBN_MEAN)[c] &&
                        variance == sbn_array(&wanted, CHANNELS, SBN_VARIANCE)[c]);
            assert_true(sbn_invstd_of(mean, variance, total.header.eps) ==
                        sbn_array(&wanted, CHANNELS, SBN_INVSTD)[c]);
        }
    }
}

static void a_lost_reply_can_be_made_again_after_some_ranks_moved_on(void **state)
{
    for (uint64_t sequence = 1; sequence < 5; sequence++) {
        post_all(sequence);
        uint64_t first = merged_bits(sequence);
        post(0, sequence + 1);
        post(3, sequence + 1);
        memset(&total, 0xff, sizeof total);
        assert_int_equal(merged_bits(sequence), first);
    }
}

static void headers_out_of_range_are_invalid(void **state)
{
    static const struct sbn_header invalid[] = {
        {.operation = 0, .channels = 1},
        {.operation = SBN_OP_MOMENTS, .channels = 0},
        {.operation = SBN_OP_MOMENTS, .channels = SBN_MAX_CHANNELS + 1},
        {.operation = SBN_OP_MOMENTS, .channels = 1, .layer_length = SBN_LAYER_MAX},
        {.operation = SBN_OP_MOMENTS, .channels = 1, .eps = NAN},
        {.operation = SBN_OP_MOMENTS, .channels = 1, .eps = -1},
        {.operation = SBN_OP_MOMENTS, .channels = 1, .arrays = 4},
        {.operation = SBN_OP_MOMENTS, .channels = 1, .arrays = 1, .count = 2},
        {.operation = SBN_OP_SUMS, .channels = 1, .arrays = 3},
        {.operation = SBN_OP_SIT_OUT, .count = 1},
        {.operation = SBN_OP_SIT_OUT, .arrays = 1},
    };
    for (size_t i = 0; i < sizeof invalid / sizeof *invalid; i++)
        assert_false(sbn_header_is_valid(&invalid[i]));
}

#define WITH(test, vectors)                                                                        \
    {                                                                                              \
#test " (" vectors ")", test, NULL, NULL, vectors                                          \
    }
#define WITH_EACH_VARIANT(test) WITH(test, "avx512"), WITH(test, "avx2"), WITH(test, "portable")

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_EACH_VARIANT(the_bits_never_change),
        WITH_EACH_VARIANT(what_is_not_finite_is_noticed_and_stays_in_its_channel),
        WITH_EACH_VARIANT(words_give_the_same_bits_whoever_posts_them_and_however_they_arrive),
        cmocka_unit_test(a_lost_reply_can_be_made_again_after_some_ranks_moved_on),
        cmocka_unit_test(headers_out_of_range_are_invalid),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
