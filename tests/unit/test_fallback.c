/* After how many setbacks in a row a group gives up its fabric. */
#include "daemon/protocol/fallback.h"
#include "tests/support/unit.h"

static void each_kind_of_setback_has_its_count(void **state)
{
    /* Before the workers have opened, before they have connected, and afterwards. */
    static const int needed[][3] = {[SETBACK_CRASH] = {2, 2, 5},
                                    [SETBACK_HANG] = {1, 1, 5},
                                    [SETBACK_CONNECTION] = {1, 2, 2},
                                    [SETBACK_TIMEOUT] = {1, 1, 2}};
    for (enum setback_kind kind = SETBACK_CRASH; kind <= SETBACK_TIMEOUT; kind++)
        for (int stage = 0; stage < 3; stage++)
            for (int count = 1; count < 10; count++)
                assert_int_equal(
                    points_to_the_fabric((struct setback){kind, stage > 0, stage > 1, count}),
                    count >= needed[kind][stage]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_kind_of_setback_has_its_count)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
