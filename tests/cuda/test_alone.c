/* Random layers in this very process, with no child on the GPU: the form that compute-sanitizer
 * needs. On the simulator it takes a GPU as large as a real one. */
#include "tests/cuda/gpu.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"
#include "tests/support/unit.h"

static void every_kernel_runs_split_and_unsplit(void **state)
{
    setenv("SIM_MULTIPROCESSORS", "132", 1);
    struct rank self = {job_create(1, NULL), 0, NULL};
    EXPECT_OK(rank_join(&self));
    for (syncbn_dtype dtype = SYNCBN_FLOAT32; dtype <= SYNCBN_BFLOAT16; dtype++) {
        for (int form = 0; form < 4; form++) {
            struct trial trial = {.dtype = dtype,
                                  .channels = form == 3 ? 136 : 3,
                                  .dims = 3,
                                  .images = {2},
                                  .spatial = {form == 3 ? 301 : 20001},
                                  .layout = form % 2,
                                  .relu = true,
                                  .residual = true};
            trial.storage[X] = form == 2 ? OTHER_LAYOUT : DENSE;
            trial_check(self.group, &cuda_device, &trial);
        }
    }
    for (uint32_t seed = 0; seed < 30; seed++) {
        struct trial trial = random_trial(seed, 0, 1);
        trial_check(self.group, &cuda_device, &trial);
    }
    syncbn_leave(self.group);
    assert_true(job_finish(self.job));
}

int main(void)
{
    const struct CMUnitTest tests[] = {DAEMON_TEST(every_kernel_runs_split_and_unsplit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
