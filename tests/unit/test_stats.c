/* How a worker times its ranks and which layer it blames, on simulated time. */
#include "daemon/worker/stats.h"
#include "tests/support/random.h"
#include "tests/support/unit.h"

#include <stdio.h>

static struct worker_control control;
static struct local_ranks local = {.control = &control, .size = 2};
static uint64_t now = 1000 * SBN_SECOND;

/* In every layer one rank is up to 1 ms behind, as in any real job. */
static void train(int layers, int steps, int slow_layer, enum sbn_operation slow_operation)
{
    struct random random = random_from(layers);
    for (int turn = 0; turn < steps * 2 * layers; turn++) {
        struct sbn_header *request = &local.ranks[0].request;
        request->operation = turn / layers % 2 ? SBN_OP_SUMS : SBN_OP_MOMENTS;
        request->layer_length = snprintf(request->layer, SBN_LAYER_MAX, "bn%d", turn % layers);
        local.ranks[0].posted_at = now;
        now += random_below(&random, SBN_MILLISECOND);
        if (turn % layers == slow_layer && request->operation == slow_operation)
            now += 5 * SBN_MILLISECOND;
        local.ranks[1].posted_at = now;
        stats_count_times(&local, now);
    }
}

static void assert_blamed(const char *layer, enum sbn_operation operation)
{
    const struct sbn_header *blamed = &control.worker.stats.costliest.request;
    assert_int_equal(blamed->operation, operation);
    assert_int_equal(blamed->layer_length, strlen(layer));
    assert_memory_equal(blamed->layer, layer, strlen(layer));
}

static void one_slow_layer_stands_out_among_hundreds(void **state)
{
    static const int depths[] = {12, 53, 200, 1000};
    for (size_t i = 0; i < sizeof depths / sizeof *depths; i++) {
        control.worker.stats = (struct worker_stats){0};
        train(depths[i], 10, 7, SBN_OP_SUMS);
        assert_blamed("bn7", SBN_OP_SUMS);
    }
}

static void the_blame_moves_with_the_delay(void **state)
{
    train(53, 2000, 7, SBN_OP_MOMENTS);
    assert_blamed("bn7", SBN_OP_MOMENTS);
    train(53, 200, 40, SBN_OP_MOMENTS);
    assert_blamed("bn40", SBN_OP_MOMENTS);
}

static void a_post_that_the_worker_slept_through_keeps_its_own_time(void **state)
{
    static struct sbn_segment segments[3];
    static struct local_ranks three = {
        .control = &control, .size = 3, .segments = {segments, segments + 1, segments + 2}};
    local_ranks_resume(&three, 1, false);
    local_ranks_observe(&three, 1000);
    /* The last two are an earlier post's time, and a clock's that is not the worker's. */
    const uint64_t given[] = {1500, 900, 7000}, believed[] = {1500, 2000, 2000};
    for (int rank = 0; rank < 3; rank++) {
        segments[rank].rank.waits_since = given[rank];
        segments[rank].requests[1].sequence = segments[rank].rank.posted = 1;
    }
    local_ranks_observe(&three, 2000);
    for (int rank = 0; rank < 3; rank++)
        assert_int_equal(three.ranks[rank].posted_at, believed[rank]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_slow_layer_stands_out_among_hundreds),
        cmocka_unit_test(the_blame_moves_with_the_delay),
        cmocka_unit_test(a_post_that_the_worker_slept_through_keeps_its_own_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
