/* The merge, and what recovery needs of it. */
#include "proto/merge.h"
#include "tests/support/unit.h"

#include <math.h>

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

static uint64_t merged_bits(uint64_t sequence)
{
    sbn_merge_begin(&total.header, &sbn_request_slot(&segments[0], sequence)->header);
    for (int rank = 0; rank < RANKS; rank++) {
        const struct sbn_slot *slot = sbn_request_slot(&segments[rank], sequence);
        assert_true(sbn_header_is_valid(&slot->header));
        sbn_merge_add(&total.header, total.payload, &slot->header, slot->payload);
    }
    sbn_merge_finish(&total.header, total.payload);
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

/* A job must get the same bits from every release, compiler and processor. */
static void the_bits_never_change(void **state)
{
    post_all(1);
    assert_int_equal(merged_bits(1), UINT64_C(0x1ca6aa43ab491422));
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_bits_never_change),
        cmocka_unit_test(a_lost_reply_can_be_made_again_after_some_ranks_moved_on),
        cmocka_unit_test(headers_out_of_range_are_invalid),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
