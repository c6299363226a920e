/* Random layers in this very process, with no child on the GPU: the form that compute-sanitizer
 * needs. On the simulator it takes a GPU as large as a real one. */
#include "tests/cuda/gpu.h"
#include "tests/support/daemon.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"
#include "tests/support/unit.h"

static const struct trial forms[] = {
    {.channels = 3, .spatial = {20000}},
    {.channels = 3, .spatial = {20001}},
    {.channels = 3, .spatial = {20000}, .layout = SYNCBN_CHANNELS_LAST},
    {.channels = 3, .spatial = {20001}, .layout = SYNCBN_CHANNELS_LAST},
    {.channels = 136, .spatial = {301}, .layout = SYNCBN_CHANNELS_LAST},
    {.channels = 3, .spatial = {5000}, .storage[X] = OTHER_LAYOUT},
};

static void every_kernel_runs_split_and_unsplit(void **state)
{
    setenv("CUDA_SIM_MULTIPROCESSORS", "132", 1);
    setenv("CUDA_SIM_CACHE_BYTES", "1000000", 1);
    struct rank self = {job_create(1, NULL), 0, NULL};
    EXPECT_OK(rank_join(&self));
    for (syncbn_dtype dtype = SYNCBN_FLOAT32; dtype <= SYNCBN_BFLOAT16; dtype++) {
        for (int form = 0; form < COUNT_OF(forms); form++) {
            struct trial trial = forms[form];
            trial.dtype = dtype;
            trial.dims = 3;
            trial.images[0] = 2;
            trial.relu = trial.residual = true;
            trial_check(self.group, &cuda_device, &trial);
        }
    }
    /* Several blocks count this mask. */
    trial_check(self.group, &cuda_device,
                &(struct trial){
                    .channels = 2, .dims = 3, .images = {3}, .spatial = {3000}, .masks = {PADDED}});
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
