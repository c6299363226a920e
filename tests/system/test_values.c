/* The layer's results, from real processes and the real daemon, for every placement that the
 * program is linked with. The scenarios are in values/, and each trial is also checked in full
 * against the oracle. */
#include "tests/support/daemon.h"
#include "tests/support/unit.h"
#include "tests/system/values/scenarios.h"

static const struct placement *placement;
const struct device *device;

static void enter_scenario(struct rank *self)
{
    const struct scenario *scenario = self->job->argument;
    device = placement->enter(placement, self->rank);
    scenario->main(self);
}

static const char *left_out = "";

static void run_scenario(void **state)
{
    const struct scenario *scenario = *state;
    if (!placement->available(placement))
        SKIP("this machine lacks that instruction set or GPU");
    if (strcmp(scenario->name, left_out) == 0)
        SKIP("the command line leaves it out");
    assert_true(run_job(scenario->ranks, enter_scenario, scenario));
}

/* The quick tier runs each scenario with one placement, and the broad tier with the others. */
static bool is_in_this_tier(int scenario, int index)
{
    int placements = 1;
    while (placement_at(placements))
        placements++;
    const char *tier = getenv("TEST_TIER");
    return !tier || !*tier || (scenario % placements == index) == (strcmp(tier, "quick") == 0);
}

enum { MOST_SCENARIOS = 64 };

static int run_placement(int index)
{
    static const struct scenario *const lists[] = {
        scenarios_of_statistics, scenarios_of_precision,    scenarios_of_layouts,
        scenarios_of_fusion,     scenarios_of_whole_layers, NULL};
    char names[MOST_SCENARIOS][128];
    struct CMUnitTest tests[MOST_SCENARIOS];
    size_t count = 0;
    for (int list = 0, number = 0; lists[list]; list++) {
        for (const struct scenario *each = lists[list]; each->name; each++, number++) {
            EXPECT(number < MOST_SCENARIOS);
            bool is_chosen = is_in_this_tier(number, index);
            placement = placement_at(index);
            format_text(names[number], sizeof *names, "%s (%s, size %d)", each->name,
                        placement->name, each->ranks);
            if (is_chosen)
                tests[count++] = (struct CMUnitTest){names[number], run_scenario, daemon_start,
                                                     daemon_finish, (void *)each};
            else
                printf("# deselected - %s\n", names[number]);
        }
    }
    fflush(stdout);
    return _cmocka_run_group_tests(placement->name, tests, count, NULL, NULL);
}

/* An argument names a scenario to skip. */
int main(int argc, char **argv)
{
    left_out = argc > 1 ? argv[1] : left_out;
    int failures = 0;
    for (int index = 0; placement_at(index); index++)
        failures += run_placement(index);
    return failures != 0;
}
