/* The coordinator's verdicts, on simulated time. */
#include "daemon/coordinator/round.h"
#include "proto/clock.h"
#include "tests/support/unit.h"

#include <stdio.h>

static struct round gathering;
static struct sbn_error failure;

static void begin(int size)
{
    static struct entrant who[SBN_MAX_NODE_RANKS];
    static struct attendance ranks[SBN_MAX_NODE_RANKS];
    static const struct sbn_error none;
    gathering = (struct round){.sequence = 8, .size = size, .who = who, .ranks = ranks};
    for (int rank = 0; rank < size; rank++) {
        who[rank] = (struct entrant){100 + rank, "node-a", 1800 * SBN_SECOND, &none, &none};
        ranks[rank] = (struct attendance){0};
    }
}

static void post(int rank, const char *layer, uint64_t at)
{
    struct attendance *attendance = &gathering.ranks[rank];
    attendance->posted = true;
    attendance->posted_at = at;
    attendance->request = (struct sbn_header){.operation = SBN_OP_MOMENTS,
                                              .channels = 64,
                                              .arrays = 2,
                                              .count = 2,
                                              .eps = 1e-5,
                                              .layer_length = (uint32_t)strlen(layer)};
    memcpy(attendance->request.layer, layer, strlen(layer));
}

static struct judgement judge(uint64_t now, enum verdict expected)
{
    struct judgement judgement = round_judge(&gathering, now, &failure);
    assert_int_equal(judgement.verdict, expected);
    return judgement;
}

static void an_idle_group_waits_for_ever_whoever_has_gone(void **state)
{
    begin(3);
    gathering.ranks[0].departure = DIED;
    gathering.ranks[1].departure = LEFT;
    post(1, "bn", 0);
    assert_int_equal(judge(SBN_LONGEST_TIMEOUT, VERDICT_WAIT).judge_again_at, SBN_NEVER);
}

static void each_timeout_runs_from_its_own_post(void **state)
{
    begin(12);
    post(0, "bn", 5 * SBN_SECOND);
    post(1, "bn", 100 * SBN_SECOND);
    post(9, "bn", 100 * SBN_SECOND);
    gathering.who[1].timeout_ns = 60 * SBN_SECOND;
    assert_int_equal(judge(160 * SBN_SECOND - 1, VERDICT_WAIT).judge_again_at, 160 * SBN_SECOND);
    judge(160 * SBN_SECOND, VERDICT_FAIL);
    assert_string_equal(
        failure.text,
        "timed out: ranks 0-1, 9 waited 60 s in forward of layer \"bn\" (exchange 8) for "
        "rank 2 (pid 102 on node-a), rank 3 (pid 103 on node-a), rank 4 (pid 104 on node-a), "
        "rank 5 (pid 105 on node-a) and ranks 6-8, 10-11");
}

static void a_late_but_complete_round_is_served(void **state)
{
    begin(2);
    post(0, "bn", 0);
    post(1, "bn", 9000 * SBN_SECOND);
    judge(9000 * SBN_SECOND, VERDICT_MERGE);
}

static void a_disagreement_names_every_side(void **state)
{
    begin(6);
    for (int rank = 0; rank < 5; rank++)
        post(rank, rank == 2 ? "bn3" : "bn2", 0);
    gathering.ranks[4].request = (struct sbn_header){.operation = SBN_OP_SIT_OUT};
    uint64_t soon = judge(1, VERDICT_WAIT).judge_again_at;
    assert_true(soon <= SBN_SECOND);
    judge(soon, VERDICT_FAIL);
    post(5, "bn", 1);
    judge(1, VERDICT_FAIL);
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
    for (int rank = 0; rank < gathering.size; rank++) {
        snprintf(name, sizeof name, "%0255d", rank == 255 ? 2 : rank % 2);
        post(rank, name, 0);
    }
    judge(0, VERDICT_FAIL);
    assert_contains(failure.text, "20, 22 and 116 more asked");
    assert_contains(failure.text, "rank 255 asked");
    assert_contains(failure.text, "0002\" (64 channels");
}

static void a_death_is_named_before_the_leaving_that_it_caused(void **state)
{
    begin(3);
    gathering.ranks[0].departure = LEFT;
    gathering.ranks[1].departure = DIED;
    post(2, "bn", 0);
    judge(0, VERDICT_FAIL);
    assert_string_equal(failure.text,
                        "rank 1 (pid 101 on node-a) exited or was killed after 7 exchanges, "
                        "but rank 2 went on to forward of layer \"bn\"");
}

static void a_rejection_counts_only_against_ranks_that_had_fewer(void **state)
{
    static const struct sbn_error why = {SBN_ERR_ARGUMENT, "bad news"};
    begin(2);
    gathering.ranks[0].rejected = 1;
    gathering.who[1].rejection = &why;
    post(0, "bn", 0);
    judge(0, VERDICT_WAIT);
    gathering.ranks[1].rejected = 1;
    judge(0, VERDICT_WAIT);
    gathering.ranks[1].rejected = 2;
    judge(0, VERDICT_FAIL);
    assert_contains(failure.text, "rank 1 (pid 101 on node-a) made a bad call");
    assert_contains(failure.text, "bad news");
}

static void one_value_among_ranks_that_sit_out_is_too_few(void **state)
{
    begin(2);
    post(0, "bn", 0);
    post(1, "bn", 0);
    gathering.ranks[0].request = (struct sbn_header){.operation = SBN_OP_SIT_OUT};
    assert_ptr_equal(judge(0, VERDICT_MERGE).request, &gathering.ranks[1].request);
    gathering.ranks[1].request.count = 1;
    judge(0, VERDICT_FAIL);
    assert_int_equal(failure.status, SBN_ERR_TOO_FEW);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_idle_group_waits_for_ever_whoever_has_gone),
        cmocka_unit_test(each_timeout_runs_from_its_own_post),
        cmocka_unit_test(a_late_but_complete_round_is_served),
        cmocka_unit_test(a_disagreement_names_every_side),
        cmocka_unit_test(the_odd_rank_out_is_named_among_many_long_names),
        cmocka_unit_test(a_death_is_named_before_the_leaving_that_it_caused),
        cmocka_unit_test(a_rejection_counts_only_against_ranks_that_had_fewer),
        cmocka_unit_test(one_value_among_ranks_that_sit_out_is_too_few),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
