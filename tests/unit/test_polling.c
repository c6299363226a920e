/* When a worker yields and when it sleeps, on simulated time. */
#include "daemon/worker/polling.h"
#include "tests/support/unit.h"

#define SLICE (4 * SBN_MILLISECOND)

static const struct prospect from_hosts = {AWAITS_FIRST_POST, false, true};
static const struct prospect from_a_gpu = {AWAITS_FIRST_POST, true, true};
static const struct prospect from_the_network = {AWAITS_NETWORK, false, true};

static struct polling polling;
static uint64_t now;

static int reset(void **state)
{
    polling = (struct polling){0};
    return 0;
}

static void yield(uint64_t length, uint64_t needed_for)
{
    now += length;
    polling_note_yield(&polling, length, needed_for, now);
}

/* After a wake-up, with yields that each take a microsecond. */
static int yields_until_sleep(struct prospect prospect)
{
    int yields = 0;
    polling.slept_at = now;
    polling_note_news(&polling, now);
    for (; polling_goes_on(&polling, prospect, now); yields++)
        yield(SBN_MICROSECOND, 0);
    return yields;
}

static void with_a_core_of_its_own_it_polls(void **state)
{
    assert_int_equal(yields_until_sleep(from_hosts), 1000);
    assert_int_equal(yields_until_sleep(from_the_network), 1000);
    assert_int_equal(yields_until_sleep(from_a_gpu), 10000);
}

static void beside_a_rank_it_yields_once(void **state)
{
    yield(SLICE, SBN_MICROSECOND);
    assert_int_equal(yields_until_sleep(from_hosts), 1);
    assert_int_equal(yields_until_sleep((struct prospect){.beside_a_rank = false}), 1000);
    assert_int_equal(yields_until_sleep(from_the_network), 1000);
    assert_int_equal(yields_until_sleep(from_a_gpu), 10000);
}

static void beside_a_loader_it_hardly_loses_a_slice_and_then_recovers(void **state)
{
    const struct prospect prospects[] = {from_hosts, from_a_gpu, from_the_network};
    for (int i = 0; i < 3; i++) {
        uint64_t lost = 0;
        for (uint64_t end = now + 10 * SBN_SECOND; now < end; now += 100 * SBN_MICROSECOND) {
            polling_note_news(&polling, now);
            if (polling_goes_on(&polling, prospects[i], now)) {
                yield(SLICE, SLICE);
                lost += SLICE;
            }
        }
        assert_in_range(lost, SLICE, SBN_SECOND / 10);
        now += SBN_LONGEST_PAUSE;
        assert_int_equal(yields_until_sleep(from_hosts), 1000);
    }
}

static void a_stray_interruption_pauses_it_only_briefly(void **state)
{
    for (int interruption = 0; interruption < 10; interruption++) {
        yield(SBN_MILLISECOND, SBN_MILLISECOND);
        assert_int_equal(yields_until_sleep(from_a_gpu), 0);
        now += SBN_SHORTEST_PAUSE;
        assert_int_equal(yields_until_sleep(from_a_gpu), 10000);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(with_a_core_of_its_own_it_polls, reset),
        cmocka_unit_test_setup(beside_a_rank_it_yields_once, reset),
        cmocka_unit_test_setup(beside_a_loader_it_hardly_loses_a_slice_and_then_recovers, reset),
        cmocka_unit_test_setup(a_stray_interruption_pauses_it_only_briefly, reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
