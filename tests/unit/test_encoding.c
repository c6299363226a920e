/* What a request loses when it becomes words. */
#include "kernels/dtype.h"
#include "proto/encoding.h"
#include "tests/support/expect.h"
#include "tests/support/random.h"
#include "tests/support/unit.h"

#include <float.h>

static const struct {
    enum sbn_dtype dtype;
    enum sbn_encoding encoding;
    uint16_t largest;
} types[] = {{SBN_FLOAT16, SBN_ENCODE_FLOAT16, 0x7bff},
             {SBN_BFLOAT16, SBN_ENCODE_BFLOAT16, 0x7f7f}};

static double value_of(int type, int magnitude, bool is_negative)
{
    const uint16_t room[4] = {(uint16_t)(magnitude | is_negative << 15)};
    return sbn_get(types[type].dtype, room, 0);
}

static struct sbn_moments through_a_word(int type, struct sbn_moments moments, double count)
{
    uint64_t word = sbn_encode_moments(moments, 1 / count, types[type].encoding);
    assert_true(word != 0);
    return sbn_decode_moments(word, count, types[type].encoding);
}

static void a_constant_channel_is_exact_at_every_value(void **state)
{
    for (int type = 0; type < COUNT_OF(types); type++) {
        for (int bits = 0; bits <= 2 * types[type].largest + 1; bits++) {
            double value = value_of(type, bits / 2, bits % 2);
            struct sbn_moments found = through_a_word(type, (struct sbn_moments){value, 0}, 5);
            assert_true(found.mean == value && found.deviations == 0);
        }
    }
}

/* Two values, in any proportion, reach every distance between the mean and its nearest number. When
 * they are neighbours and one is rare, the mean is up to 10^8 deviations from 0. */
static void moments_keep_20_bits_wherever_the_mean_is(void **state)
{
    struct random random = random_from(1);
    for (int trial = 0; trial < 400000; trial++) {
        const int type = trial % 2, largest = types[type].largest;
        const int low = random_below(&random, largest);
        const int high = trial % 3 ? low + 1 : low + 1 + random_below(&random, largest - low);
        const bool is_negative = random_below(&random, 2);
        const double a = value_of(type, low, is_negative);
        const double b = value_of(type, high, is_negative ^ (trial % 5 == 0));
        const double count = 2 * floor(exp2(30 * random_uniform(&random)));
        const double some = floor(pow(count / 2, trial % 7 ? random_uniform(&random) : 1));
        const double share = (trial % 4 < 2 ? some : count - some) / count;
        const double spread = fabs(b - a) * sqrt(share * (1 - share));
        const struct sbn_moments wanted = {a + share * (b - a), spread * spread * count};
        const struct sbn_moments found = through_a_word(type, wanted, count);
        /* Below that, the kernels' own fp32 squares have vanished long before. */
        if (spread < FLT_MIN)
            continue;
        assert_true(is_near(found.mean, wanted.mean,
                            0x1.01p-20 * spread + DBL_EPSILON * fabs(wanted.mean)));
        assert_true(is_near(sqrt(found.deviations / count), spread, 0x1.01p-21 * spread));
    }
}

static void sums_keep_21_bits_far_beyond_the_range_of_fp32(void **state)
{
    struct random random = random_from(2);
    for (int trial = 0; trial < 100000; trial++) {
        const double sum = trial % 9 ? ldexp(random_normal(&random), trial % 601 - 300) : 0;
        const double dot = trial % 7 ? ldexp(random_normal(&random), trial % 599 - 300) : 0;
        const uint64_t word = sbn_encode_sums(sum, dot);
        assert_true(word != 0);
        assert_true(is_near(sbn_decode_sum(word), sum, 0x1p-21 * fabs(sum)));
        assert_true(is_near(sbn_decode_dot(word), dot, 0x1p-21 * fabs(dot)));
    }
}

static void what_is_not_finite_stays_so_and_is_never_taken_for_not_yet(void **state)
{
    const double poisons[] = {INFINITY,
                              -INFINITY,
                              NAN,
                              sbn_double_of(UINT64_MAX),
                              sbn_double_of(UINT64_MAX >> 1),
                              sbn_double_of(0xfff0000000000001)};
    for (int i = 0; i < COUNT_OF(poisons); i++) {
        const double poison = poisons[i];
        assert_true(sbn_encode_double(poison) && sbn_encode_sums(poison, poison));
        assert_false(isfinite(sbn_decode_double(sbn_encode_double(poison))));
        const uint64_t words[] = {sbn_encode_sums(poison, 1), sbn_encode_sums(1, poison)};
        assert_true(!isfinite(sbn_decode_sum(words[0])) && sbn_decode_dot(words[0]) == 1);
        assert_true(sbn_decode_sum(words[1]) == 1 && !isfinite(sbn_decode_dot(words[1])));
        for (int type = 0; type < COUNT_OF(types); type++) {
            assert_true(isnan(through_a_word(type, (struct sbn_moments){poison, 1}, 2).mean));
            assert_true(isnan(through_a_word(type, (struct sbn_moments){1, poison}, 2).deviations));
        }
    }
    assert_true(sbn_encode_double(0) && sbn_encode_count(0) && sbn_encode_count(UINT64_MAX));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_constant_channel_is_exact_at_every_value),
        cmocka_unit_test(moments_keep_20_bits_wherever_the_mean_is),
        cmocka_unit_test(sums_keep_21_bits_far_beyond_the_range_of_fp32),
        cmocka_unit_test(what_is_not_finite_stays_so_and_is_never_taken_for_not_yet),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
