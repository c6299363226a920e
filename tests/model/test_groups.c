/* Groups on simulated time, under seeded schedules of delay and loss. An argument gives the number
 * of schedules, and a second the first seed. */
#include "tests/model/world.h"
#include "tests/support/expect.h"
#include "tests/support/unit.h"

enum { STEPS = 12, MOST_FAULTS = 8 };

static uint32_t schedules = 1500, first_seed;
static int placement[WORLD_RANKS], size;

static void begin_schedule(uint32_t seed)
{
    expect_context("seed %u", seed);
    world_begin(seed, 1 + (int)(seed / 3 % WORLD_NODES));
    size = 2 + random_below(&world.random, WORLD_RANKS - 1);
    for (int rank = 0; rank < size; rank++)
        placement[rank] = random_below(&world.random, world.node_count);
    ranks_start_job(0, size, placement, STEPS);
}

static uint64_t random_span(void)
{
    double share = random_uniform(&world.random);
    return (uint64_t)(share * share * 15 * (double)SBN_SECOND);
}

/* For longer than the timeout, as a scheduler does it. Each process resumes in its own time.
 * Private daemons are part of the job, and a service may be restarted meanwhile. */
static void suspend_the_job(void)
{
    uint64_t until = world.now + WORLD_TIMEOUT + random_span();
    int kind = random_below(&world.random, 3);
    for (int rank = 0; rank < world_rank_count; rank++)
        world_ranks[rank].suspended_until = until + world_delay();
    for (int node = 0; node < world.node_count && kind == 0; node++) {
        world.nodes[node].frozen_until = until + world_delay();
        world.nodes[node].workers_stopped_until = until + world_delay();
    }
    if (kind == 1)
        world_kill_daemon(random_below(&world.random, world.node_count), random_span());
    while (world.now < until)
        world_step(until);
}

static void cause_a_fault(void)
{
    int index = random_below(&world.random, world.node_count);
    struct world_node *node = &world.nodes[index];
    /* It takes long to simulate. */
    if (random_below(&world.random, 60) == 0)
        suspend_the_job();
    switch (random_below(&world.random, 11)) {
    case 0:
        workers_kill_one();
        return;
    case 1:
        workers_stop_one();
        return;
    case 2:
        workers_lose_a_message();
        return;
    case 3:
        network_break_one();
        return;
    case 4:
        world_kill_daemon(index, random_span());
        return;
    case 5:
        world_kill_daemon(0, world_delay());
        return;
    case 6:
        for (int each = 0; each < world.node_count; each++)
            world_kill_daemon(each, random_span());
        return;
    case 7:
        node->cut_until = world.now + random_span();
        return;
    case 8:
        node->frozen_until = world.now + random_span();
        return;
    case 9:
        world.kill_in_next_reply = true;
        return;
    default:
        world.kill_in_next_start = true;
    }
}

/* Counted in steps, so that faults fall where things happen. */
static void run_a_while(void)
{
    for (int steps = random_below(&world.random, 120); steps > 0; steps--)
        world_step(world.now + SBN_SECOND);
}

static void run_through_faults(void)
{
    for (int faults = random_below(&world.random, MOST_FAULTS + 1); faults > 0; faults--) {
        run_a_while();
        cause_a_fault();
    }
}

static void run_to_the_end(uint64_t timeout)
{
    for (uint64_t give_up_at = world.now + timeout; !ranks_are_finished();) {
        EXPECT(world.now < give_up_at);
        world_step(give_up_at);
    }
    for (uint64_t quiet_at = world.now + 90 * SBN_SECOND; world.now < quiet_at;)
        world_step(quiet_at);
    for (int node = 0; node < world.node_count; node++)
        EXPECT(!world.nodes[node].node.groups && !world.nodes[node].coordinator.groups);
    EXPECT(workers_count() == 0);
}

static void expect_success(const struct world_rank *rank)
{
    if (rank->state != RANK_DONE || rank->collected != STEPS)
        expect_failed(__FILE__, __LINE__, "rank %d failed: %s", rank->rank, rank->error.text);
}

static void no_fault_of_the_service_costs_a_rank_anything(void **state)
{
    for (uint32_t seed = first_seed; seed < first_seed + schedules; seed++) {
        begin_schedule(seed);
        run_through_faults();
        run_to_the_end(WORLD_TIMEOUT / 2);
        for (int rank = 0; rank < size; rank++)
            expect_success(&world_ranks[rank]);
        world_end();
    }
}

static bool has_begun(void)
{
    for (int rank = 0; rank < size; rank++)
        if (world_ranks[rank].state == RANK_JOINING)
            return false;
    return true;
}

static void a_dead_rank_is_named_long_before_the_timeout_whatever_else_fails(void **state)
{
    int failures = 0;
    for (uint32_t seed = first_seed; seed < first_seed + schedules; seed++) {
        begin_schedule(seed);
        while (!has_begun())
            world_step(world.now + SBN_SECOND);
        run_through_faults();
        int victim = random_below(&world.random, size);
        ranks_kill(&world_ranks[victim]);
        run_through_faults();
        run_to_the_end(WORLD_TIMEOUT / 2);
        for (const struct world_rank *rank = world_ranks; rank < world_ranks + size; rank++) {
            /* If the diagnosis is lost with a daemon, a rank that had heard it may be named
             * instead.
             */
            if (rank->state == RANK_FAILED)
                EXPECT(rank->error.status == SBN_ERR_PEER &&
                       strncmp(rank->error.text, "rank ", 5) == 0);
            else if (rank->rank != victim)
                expect_success(rank);
            failures += strstr(rank->error.text, TEXT("rank %d (", victim)) == rank->error.text;
        }
        world_end();
    }
    assert_true(failures > (int)schedules / 2);
}

static void a_timeout_counts_only_running_time_and_names_the_absent_rank(void **state)
{
    for (uint32_t seed = first_seed; seed < first_seed + schedules / 20; seed++) {
        begin_schedule(seed);
        struct world_rank *absent = &world_ranks[random_below(&world.random, size)];
        const struct world_rank *waiter = &world_ranks[absent == world_ranks];
        absent->hangs = true;
        absent->steps = 3;
        while (waiter->segment->rank.posted <= 3)
            world_step(world.now + SBN_SECOND);
        uint64_t began = waiter->stopwatch.running_ns;
        if (seed % 2)
            suspend_the_job();
        run_through_faults();
        /* One more recovery is under way just when the time runs out. */
        while (waiter->stopwatch.wait.waited_ns < WORLD_TIMEOUT - SBN_SECOND / 2)
            world_step(world.now + SBN_SECOND / 4);
        if (seed % 3 != 2)
            world_kill_daemon(random_below(&world.random, world.node_count), world_delay());
        while (waiter->state != RANK_FAILED)
            world_step(world.now + SBN_SECOND);
        EXPECT_NEAR(sbn_seconds(waiter->stopwatch.running_ns - began), sbn_seconds(WORLD_TIMEOUT),
                    4);
        EXPECT_TEXT(waiter->error.text, "timed out", "waited 300 s",
                    TEXT("for rank %d (", absent->rank));
        EXPECT(!strstr(waiter->error.text, "only part of its request") == !absent->has_gpu);
        world_end();
    }
}

/* A reply that mixed the two jobs would fail its check. */
static void a_job_that_is_started_anew_never_mixes_with_its_former_self(void **state)
{
    int successes = 0;
    for (uint32_t seed = first_seed; seed < first_seed + schedules; seed++) {
        begin_schedule(seed);
        while (!has_begun())
            world_step(world.now + SBN_SECOND);
        run_a_while();
        for (int node = 0; node < world.node_count; node++)
            world_kill_daemon(node, world_delay());
        int survivors = random_below(&world.random, size);
        for (int rank = survivors; rank < size; rank++)
            ranks_kill(&world_ranks[rank]);
        ranks_start_job(1, size, placement, STEPS);
        run_through_faults();
        run_to_the_end(2 * WORLD_TIMEOUT);
        successes += world_ranks[size].state == RANK_DONE;
        world_end();
    }
    assert_true(successes > (int)schedules / 10);
}

int main(int argc, char **argv)
{
    schedules = argc > 1 ? (uint32_t)strtoul(argv[1], NULL, 10) : schedules;
    first_seed = argc > 2 ? (uint32_t)strtoul(argv[2], NULL, 10) : 0;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_fault_of_the_service_costs_a_rank_anything),
        cmocka_unit_test(a_dead_rank_is_named_long_before_the_timeout_whatever_else_fails),
        cmocka_unit_test(a_timeout_counts_only_running_time_and_names_the_absent_rank),
        cmocka_unit_test(a_job_that_is_started_anew_never_mixes_with_its_former_self),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
