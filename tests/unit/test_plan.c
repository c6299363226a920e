/* Which walk a call gets, and how it is spread over a GPU. */
#include "kernels/cuda/plan.h"
#include "tests/support/expect.h"
#include "tests/support/unit.h"

enum { H100 = 132, H100_CACHE = 50 << 20 };

static _Alignas(16) char somewhere[4];

/* Strides are in the order N, C, H, W. */
static struct sbn_view view_of(const int64_t strides[4])
{
    return (struct sbn_view){somewhere, strides[1], {strides[0], strides[2], strides[3]}};
}

static struct sbn_tensors arranged(enum sbn_dtype dtype, int64_t images, int channels, int64_t side,
                                   const int64_t *x, const int64_t *other)
{
    struct sbn_tensors tensors = {.dtype = dtype,
                                  .channels = channels,
                                  .axes = 3,
                                  .count = images * side * side,
                                  .sizes = {images, side, side},
                                  .views = {[SBN_X] = view_of(x), [SBN_ADDEND] = view_of(other)}};
    sbn_arrange(&tensors);
    return tensors;
}

static struct sbn_tensors dense(enum sbn_dtype dtype, bool last, int64_t images, int channels,
                                int64_t side)
{
    int64_t plane = side * side;
    const int64_t strides[2][4] = {{channels * plane, plane, side, 1},
                                   {channels * plane, 1, side * channels, channels}};
    return arranged(dtype, images, channels, side, strides[last], strides[last]);
}

static struct sbn_cuda_plan plan_of(struct sbn_tensors tensors, bool backward, bool may_split)
{
    struct sbn_layer layer = {
        .tensors = tensors, .backward = backward, .training = true, .running_mean = somewhere};
    return sbn_cuda_make_plan(&layer, H100, may_split ? SBN_CUDA_REDUCE : SBN_CUDA_REDUCE_UNSPLIT);
}

static void common_tensors_get_the_fast_walks(void **state)
{
    const int64_t first[] = {200, 25, 5, 1}, last[] = {200, 1, 40, 8},
                  transposed[] = {200, 25, 1, 5};
    const int64_t first_slice[] = {400, 25, 5, 1}, last_slice[] = {400, 1, 80, 16};
    assert_int_equal(arranged(SBN_FLOAT32, 2, 8, 5, first, first_slice).arrangement, SBN_PLANES);
    assert_int_equal(arranged(SBN_FLOAT32, 2, 8, 5, transposed, transposed).arrangement,
                     SBN_PLANES);
    assert_int_equal(arranged(SBN_FLOAT32, 2, 8, 5, last, last_slice).arrangement, SBN_ROWS);
    assert_int_equal(arranged(SBN_FLOAT32, 2, 8, 5, first, last).arrangement, SBN_STRIDED);
    assert_int_equal(arranged(SBN_FLOAT32, 2, 8, 5, first, transposed).arrangement, SBN_STRIDED);
    assert_int_equal(dense(SBN_FLOAT32, false, 2, 8, 1).arrangement, SBN_ROWS);
    assert_int_equal(dense(SBN_FLOAT32, true, 2, 1, 5).arrangement, SBN_PLANES);
}

static void the_grid_fills_the_gpu_at_any_number_of_channels(void **state)
{
    const int resident = H100 * SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR;
    for (int channels = 1; channels <= 4096; channels++) {
        for (int kind = 0; kind < 8; kind++) {
            /* About 50 million elements. */
            struct sbn_tensors tensors =
                dense(SBN_FLOAT32 + kind / 2, kind % 2, 16384 / channels, channels, 56);
            struct sbn_cuda_plan plan = plan_of(tensors, false, true);
            int blocks = plan.tiles * plan.splits, waves = (blocks + resident - 1) / resident;
            assert_true(blocks >= 0.66 * waves * resident);
            assert_true(plan.splits == 1 || plan.splits * channels <= SBN_CUDA_MAX_PARTIAL_SUMS);
        }
    }
}

static void one_wave_has_room_for_the_other_blocks_and_for_nccl(void **state)
{
    static const int resnet50[][2] = {{64, 112},  {64, 56},  {256, 56}, {128, 56},
                                      {128, 28},  {512, 28}, {256, 28}, {256, 14},
                                      {1024, 14}, {512, 14}, {512, 7},  {2048, 7}};
    enum { HELD_BY_NCCL = 24, PLACES = SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR };
    for (int i = 0; i < COUNT_OF(resnet50); i++) {
        for (int images = 1; images <= 256; images++) {
            struct sbn_tensors tensors =
                dense(SBN_FLOAT16, true, images, resnet50[i][0], resnet50[i][1]);
            struct sbn_cuda_plan forward = plan_of(tensors, false, true),
                                 backward = plan_of(tensors, true, true);
            assert_in_range(forward.update_blocks, 1, 8);
            assert_in_range(forward.tiles * forward.splits + forward.update_blocks, 2,
                            H100 * PLACES);
            assert_in_range(backward.tiles * backward.splits + 1, 2,
                            (H100 - HELD_BY_NCCL) * PLACES);
        }
    }
}

static void rows_of_three_channels_are_whole_packs(void **state)
{
    struct sbn_tensors tensors = dense(SBN_BFLOAT16, true, 2, 3, 224);
    struct sbn_cuda_plan plan = plan_of(tensors, false, true);
    assert_int_equal(plan.fold * 3 * 2, plan.line_packs * SBN_CUDA_PACK_BYTES);
}

static void only_whole_aligned_packs_get_the_regular_walk(void **state)
{
    for (int last = 0; last < 2; last++) {
        struct sbn_tensors tensors = dense(SBN_FLOAT16, last, 2, 64, 56),
                           odd = dense(SBN_FLOAT16, last, 1, 3, 7);
        assert_true(plan_of(tensors, false, true).regular);
        assert_false(plan_of(odd, false, true).regular);
        tensors.views[SBN_ADDEND].data = somewhere + 2;
        assert_false(plan_of(tensors, false, true).regular);
    }
}

static void short_odd_planes_are_walked_as_rows_of_whole_packs(void **state)
{
    for (int side = 3; side <= 15; side += 2) {
        struct sbn_cuda_plan plan = plan_of(dense(SBN_BFLOAT16, false, 32, 512, side), true, true);
        assert_int_equal(plan.arrangement, SBN_ROWS);
        assert_true(plan.regular);
        assert_int_equal(plan.tile_channels * side * side * 2, plan.team * SBN_CUDA_PACK_BYTES);
    }
}

static void a_small_layer_is_not_split(void **state)
{
    for (int channels = 8; channels <= 1024; channels += 8)
        assert_int_equal(plan_of(dense(SBN_FLOAT16, true, 2, channels, 28), true, true).splits, 1);
}

static bool is_one_launch(struct sbn_tensors tensors, bool backward, struct sbn_cuda_plan *plan)
{
    struct sbn_layer layer = {.tensors = tensors, .backward = backward, .training = true};
    return sbn_cuda_plan_one_launch(&layer, H100, H100_CACHE, plan);
}

static void whatever_fits_the_cache_is_one_launch_in_one_wave(void **state)
{
    enum { HELD_BY_NCCL = 24 };
    for (int channels = 1; channels <= 4096; channels++) {
        for (int kind = 0; kind < 32; kind++) {
            const bool backward = kind & 1;
            struct sbn_tensors tensors = dense(kind & 2 ? SBN_FLOAT16 : SBN_FLOAT32, kind & 4,
                                               kind & 8 ? 2 : 7, channels, kind & 16 ? 7 : 50);
            const int64_t bytes = tensors.count * channels * sbn_dtype_size(tensors.dtype);
            struct sbn_cuda_plan plan;
            assert_int_equal(is_one_launch(tensors, backward, &plan),
                             bytes * (1 + backward) <= H100_CACHE);
            if (bytes * (1 + backward) <= H100_CACHE)
                assert_in_range(plan.tiles * plan.splits + 1, 2,
                                (H100 - backward * HELD_BY_NCCL) *
                                    SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR);
        }
    }
}

static void division_by_a_reciprocal_is_exact(void **state)
{
    for (int divisor = 1; divisor <= 65536; divisor++) {
        struct sbn_cuda_reciprocal reciprocal = {UINT32_MAX / divisor};
        int last = 65535 / divisor * divisor;
        const int dividends[] = {0, divisor - 1, last - (last > 0), last, 65535};
        for (int i = 0; i < COUNT_OF(dividends); i++)
            assert_int_equal(sbn_cuda_divide(dividends[i], reciprocal), dividends[i] / divisor);
    }
}

static void a_plan_without_a_workspace_splits_nothing(void **state)
{
    for (int last = 0; last < 2; last++) {
        struct sbn_tensors tensors = dense(SBN_FLOAT32, last, 32, 3, 224);
        assert_int_equal(plan_of(tensors, false, false).splits, 1);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(common_tensors_get_the_fast_walks),
        cmocka_unit_test(the_grid_fills_the_gpu_at_any_number_of_channels),
        cmocka_unit_test(one_wave_has_room_for_the_other_blocks_and_for_nccl),
        cmocka_unit_test(rows_of_three_channels_are_whole_packs),
        cmocka_unit_test(only_whole_aligned_packs_get_the_regular_walk),
        cmocka_unit_test(short_odd_planes_are_walked_as_rows_of_whole_packs),
        cmocka_unit_test(a_small_layer_is_not_split),
        cmocka_unit_test(whatever_fits_the_cache_is_one_launch_in_one_wave),
        cmocka_unit_test(division_by_a_reciprocal_is_exact),
        cmocka_unit_test(a_plan_without_a_workspace_splits_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
