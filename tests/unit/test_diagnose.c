/* The coordinator's diagnoses, on simulated time. */
#include "daemon/coordinator/diagnose.h"
#include "proto/util/clock.h"
#include "tests/support/unit.h"

#include <stdio.h>

static struct exchange_state exchange;
static struct sbn_error failure;

static void begin(int size)
{
    static struct rank_identity who[SBN_MAX_NODE_RANKS];
    static struct rank_progress ranks[SBN_MAX_NODE_RANKS];
    static const struct sbn_error none;
    exchange = (struct exchange_state){.sequence = 8, .size = size, .who = who, .ranks = ranks};
    for (int rank = 0; rank < size; rank++) {
        who[rank] = (struct rank_identity){100 + rank, "node-a", &none, &none};
        ranks[rank] = (struct rank_progress){0};
    }
}

static void post(int rank, const char *layer, uint64_t at)
{
    struct rank_progress *progress = &exchange.ranks[rank];
    progress->posted = true;
    progress->posted_at = at;
    progress->request = (struct sbn_header){.operation = SBN_OP_MOMENTS,
                                            .channels = 64,
                                            .arrays = 2,
                                            .count = 2,
                                            .eps = 1e-5,
                                            .layer_length = (uint32_t)strlen(layer)};
    memcpy(progress->request.layer, layer, strlen(layer));
}

static struct diagnosis expect_outcome(uint64_t now, enum outcome expected)
{
    struct diagnosis diagnosis = diagnose(&exchange, now, &failure);
    assert_int_equal(diagnosis.outcome, expected);
    return diagnosis;
}

static void an_idle_group_waits_for_ever_whoever_has_gone(void **state)
{
    begin(3);
    exchange.ranks[0].departure = DIED;
    exchange.ranks[1].departure = LEFT;
    post(1, "bn", 0);
    assert_int_equal(expect_outcome(SBN_LONGEST_TIMEOUT, OUTCOME_WAIT).deadline, SBN_NEVER);
}

static void only_a_ranks_own_clock_ends_its_wait(void **state)
{
    begin(12);
    post(0, "bn", 5 * SBN_SECOND);
    post(1, "bn", 100 * SBN_SECOND);
    post(9, "bn", 100 * SBN_SECOND);
    assert_int_equal(expect_outcome(SBN_LONGEST_TIMEOUT, OUTCOME_WAIT).deadline, SBN_NEVER);
    exchange.expired_ns = 60 * SBN_SECOND;
    expect_outcome(160 * SBN_SECOND, OUTCOME_FAIL);
    assert_string_equal(
        failure.text,
        "timed out: ranks 0-1, 9 waited 60 s in forward of layer \"bn\" (exchange 8) for "
        "rank 2 (pid 102 on node-a), rank 3 (pid 103 on node-a), rank 4 (pid 104 on node-a), "
        "rank 5 (pid 105 on node-a) and ranks 6-8, 10-11");
}

static void a_late_but_complete_exchange_is_served(void **state)
{
    begin(2);
    post(0, "bn", 0);
    post(1, "bn", 9000 * SBN_SECOND);
    expect_outcome(9000 * SBN_SECOND, OUTCOME_MERGE);
}

static void a_disagreement_names_every_side(void **state)
{
    begin(6);
    for (int rank = 0; rank < 5; rank++)
        post(rank, rank == 2 ? "bn3" : "bn2", 0);
    exchange.ranks[4].request = (struct sbn_header){.operation = SBN_OP_SIT_OUT};
    uint64_t soon = expect_outcome(1, OUTCOME_WAIT).deadline;
    assert_true(soon <= SBN_SECOND);
    expect_outcome(soon, OUTCOME_FAIL);
    post(5, "bn", 1);
    expect_outcome(1, OUTCOME_FAIL);
    assert_string_equal(failure.text,
                        "the ranks disagree at exchange 8: "
                        "ranks 0-1, 3 asked for forward of layer \"bn2\" (64 channels, eps 1e-05); "
                        "rank 2 asked for forward of layer \"bn3\" (64 channels, eps 1e-05); "
                        "rank 5 asked for forward of layer \"bn\" (64 channels, eps 1e-05)");
}

/* The one rank that is out of step is what the reader needs, however many others there are. */
static void the_odd_rank_out_is_named_among_many_long_names(void **state)
{
    char name[SBN_LAYER_MAX];
    begin(SBN_MAX_NODE_RANKS);
    for (int rank = 0; rank < exchange.size; rank++) {
        snprintf(name, sizeof name, "%0255d", rank == 255 ? 2 : rank % 2);
        post(rank, name, 0);
    }
    expect_outcome(0, OUTCOME_FAIL);
    assert_contains(failure.text, "20, 22 and 116 more asked");
    assert_contains(failure.text, "rank 255 asked");
    assert_contains(failure.text, "0002\" (64 channels");
}

static void a_death_is_named_before_the_leaving_that_it_caused(void **state)
{
    begin(3);
    exchange.ranks[0].departure = LEFT;
    exchange.ranks[1].departure = DIED;
    post(2, "bn", 0);
    expect_outcome(0, OUTCOME_FAIL);
    assert_string_equal(failure.text,
                        "rank 1 (pid 101 on node-a) exited or was killed after 7 exchanges, "
                        "but rank 2 went on to forward of layer \"bn\"");
}

static void a_request_that_is_half_written_is_waited_for_and_named(void **state)
{
    begin(2);
    post(0, "bn", 0);
    post(1, "bn", 0);
    exchange.ranks[1].is_incomplete = true;
    expect_outcome(SBN_SECOND, OUTCOME_WAIT);
    exchange.expired_ns = 60 * SBN_SECOND;
    expect_outcome(60 * SBN_SECOND, OUTCOME_FAIL);
    assert_string_equal(
        failure.text,
        "timed out: ranks 0-1 waited 60 s in forward of layer \"bn\" (exchange 8) for "
        "rank 1 (pid 101 on node-a), whose GPU has posted only part of its request");
    exchange.ranks[1].departure = DIED;
    expect_outcome(0, OUTCOME_FAIL);
    assert_string_equal(
        failure.text, "rank 1 (pid 101 on node-a) exited or was killed after 7 exchanges and part "
                      "of the next, but rank 0 went on to forward of layer \"bn\"");
}

static void a_header_can_disagree_before_its_payload_has_come(void **state)
{
    begin(2);
    post(0, "bn1", 0);
    post(1, "bn2", 0);
    exchange.ranks[1].is_incomplete = true;
    expect_outcome(SBN_SECOND, OUTCOME_FAIL);
    assert_int_equal(failure.status, SBN_ERR_MISMATCH);
}

static void a_rejection_counts_only_against_ranks_that_had_fewer(void **state)
{
    static const struct sbn_error why = {SBN_ERR_ARGUMENT, "bad news"};
    begin(2);
    exchange.ranks[0].rejected = 1;
    exchange.who[1].rejection = &why;
    post(0, "bn", 0);
    expect_outcome(0, OUTCOME_WAIT);
    exchange.ranks[1].rejected = 1;
    expect_outcome(0, OUTCOME_WAIT);
    exchange.ranks[1].rejected = 2;
    expect_outcome(0, OUTCOME_FAIL);
    assert_contains(failure.text, "rank 1 (pid 101 on node-a) made a bad call");
    assert_contains(failure.text, "bad news");
}

static void one_value_among_ranks_that_sit_out_is_too_few(void **state)
{
    begin(2);
    post(0, "bn", 0);
    post(1, "bn", 0);
    exchange.ranks[0].request = (struct sbn_header){.operation = SBN_OP_SIT_OUT};
    assert_ptr_equal(expect_outcome(0, OUTCOME_MERGE).request, &exchange.ranks[1].request);
    exchange.ranks[1].request.count = 1;
    expect_outcome(0, OUTCOME_FAIL);
    assert_int_equal(failure.status, SBN_ERR_TOO_FEW);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_idle_group_waits_for_ever_whoever_has_gone),
        cmocka_unit_test(only_a_ranks_own_clock_ends_its_wait),
        cmocka_unit_test(a_late_but_complete_exchange_is_served),
        cmocka_unit_test(a_disagreement_names_every_side),
        cmocka_unit_test(the_odd_rank_out_is_named_among_many_long_names),
        cmocka_unit_test(a_death_is_named_before_the_leaving_that_it_caused),
        cmocka_unit_test(a_request_that_is_half_written_is_waited_for_and_named),
        cmocka_unit_test(a_header_can_disagree_before_its_payload_has_come),
        cmocka_unit_test(a_rejection_counts_only_against_ranks_that_had_fewer),
        cmocka_unit_test(one_value_among_ranks_that_sit_out_is_too_few),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
