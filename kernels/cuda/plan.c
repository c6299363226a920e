#include "kernels/cuda/plan.h"

#include <stdlib.h>
#include <sys/param.h>

/* Tiles are split further until this share of the last wave's places is taken. */
#define FULL_ENOUGH 0.85
enum { MOST_WAVES = 4 };

/* The packs across a tile of rows. A reduction's are narrower in rows of fewer than LONG_ROW. */
enum { TRANSFORM_WIDTH = 16, REDUCTION_WIDTH = 8, SHORT_ROW_WIDTH = 4, LONG_ROW = 64 };

/* Channels share a block only while that leaves this many waves of blocks. */
enum { FEWEST_WAVES = 2 };

/* The most of the GPU that a plan leaves to collectives, and to the blocks that update: 1 / these.
 */
enum { COLLECTIVE_SHARE = 4, UPDATE_SHARE = 8 };

/* What a plan is made for. */
struct goal {
    enum sbn_cuda_pass pass;
    int lanes;
    int resident; /* blocks that run at once */
};

/* What NCCL holds for an all-reduce over NVLink, with a block on each. */
enum { COLLECTIVE_MULTIPROCESSORS = 24 };

static int64_t divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

/* The fewest splits with which the last wave of blocks is nearly full. */
static int choose_splits(const struct sbn_tensors *tensors, struct goal goal, int tiles,
                         int64_t packs_per_thread)
{
    /* Adding up the splits takes longer than a second batch of loads. */
    if (goal.pass == SBN_CUDA_REDUCE_UNSPLIT || tiles > SBN_CUDA_MAX_SPLIT_TILES ||
        (goal.pass != SBN_CUDA_TRANSFORM && packs_per_thread <= 2 * SBN_CUDA_PACKS_IN_FLIGHT))
        return 1;
    int64_t most = goal.pass == SBN_CUDA_TRANSFORM
                       ? divide_up(packs_per_thread, SBN_CUDA_PACKS_IN_FLIGHT / 2)
                       : MIN(divide_up(packs_per_thread, SBN_CUDA_PACKS_IN_FLIGHT),
                             SBN_CUDA_MAX_PARTIAL_SUMS / tensors->channels);
    int most_waves = goal.pass == SBN_CUDA_BOTH_PASSES ? 1 : MOST_WAVES, best = 1;
    double best_fill = 0;
    for (int waves = 1; waves <= most_waves && best_fill < FULL_ENOUGH; waves++) {
        int splits = (int)MIN(waves * goal.resident / tiles, most);
        double fill = (double)tiles * splits / (waves * goal.resident);
        if (fill > best_fill) {
            best = splits;
            best_fill = fill;
        }
    }
    return best;
}

/* The packs across a tile of rows. A wide tile suits the memory. In a reduction, a narrow one has
 * fewer splits to add up, or none. */
static int choose_width(const struct sbn_cuda_plan *plan, struct goal goal)
{
    int widest = goal.pass == SBN_CUDA_TRANSFORM ? TRANSFORM_WIDTH
                 : plan->line_packs < LONG_ROW   ? SHORT_ROW_WIDTH
                                                 : REDUCTION_WIDTH;
    for (int width = widest; goal.pass != SBN_CUDA_TRANSFORM && width > 0; width /= 2) {
        int batches = width > 1 ? 1 : 2;
        if (plan->lines * width <= batches * SBN_CUDA_PACKS_IN_FLIGHT * SBN_CUDA_THREADS &&
            divide_up(plan->line_packs, width) <= goal.resident) {
            widest = width;
            break;
        }
    }
    /* Tiles of nearly one size, in whole sectors of two packs. */
    int64_t width = divide_up(plan->line_packs, divide_up(plan->line_packs, widest));
    return (int)(width > 1 && plan->line_packs % 2 == 0 ? width + width % 2 : width);
}

/* `plan` has its lines and its team. */
static struct sbn_cuda_plan tile_rows(const struct sbn_tensors *tensors, struct goal goal,
                                      struct sbn_cuda_plan plan)
{
    plan.arrangement = SBN_ROWS;
    plan.tiles = (int)divide_up(plan.line_packs, plan.team);
    plan.tile_columns = plan.team * goal.lanes / plan.run;
    plan.tile_channels = plan.tile_columns / plan.fold;

    int block_lines = SBN_CUDA_THREADS / plan.team;
    plan.members = block_lines * plan.fold * plan.run;
    plan.splits = choose_splits(tensors, goal, plan.tiles, divide_up(plan.lines, block_lines));
    plan.step.lines = (int64_t)block_lines * plan.splits;
    plan.last_step.lines = (plan.lines - 1) / plan.step.lines * plan.step.lines;
    return plan;
}

static struct sbn_cuda_plan plan_rows(const struct sbn_tensors *tensors, struct goal goal)
{
    /* Folding makes rows of any length, such as 3 channels, a whole number of packs. A mask has
     * one byte for a pack of rows, so it rules that out, and planes as rows too. */
    int fold = tensors->mask.data ? 1 : sbn_rows_to_fold(tensors, goal.lanes, SBN_CUDA_THREADS);
    struct sbn_cuda_plan plan = {.fold = fold, .run = 1};
    plan.lines = divide_up(tensors->count, plan.fold);
    plan.line_packs = divide_up((int64_t)plan.fold * tensors->channels, goal.lanes);
    plan.team = plan.fold > 1 ? (int)plan.line_packs : choose_width(&plan, goal);
    return tile_rows(tensors, goal, plan);
}

/* Planes such as 7 x 7 begin and end inside packs, which is slow. Where they follow each other, an
 * image is a row of whole packs. Returns the packs across a tile of such rows, or 0. */
static int width_as_rows(const struct sbn_tensors *tensors, int lanes)
{
    enum { FEWEST_IMAGES = 8, NARROWEST = 8 };
    int64_t plane = tensors->sizes[0];
    if (tensors->arrangement != SBN_PLANES || tensors->mask.data ||
        tensors->sizes[1] < FEWEST_IMAGES || plane % lanes == 0 ||
        plane * tensors->channels % lanes)
        return 0;
    for (int role = 0; role < SBN_ROLES; role++)
        if (tensors->views[role].data && tensors->views[role].channel_stride != plane)
            return 0;
    int64_t values = plane;
    while (values % lanes || values < NARROWEST * lanes)
        values *= 2;
    return values <= SBN_CUDA_THREADS * lanes ? (int)(values / lanes) : 0;
}

/* Packs are aligned to the start of x, so a plane that starts inside one may need one more. */
static int64_t packs_in_plane(const struct sbn_tensors *tensors, int lanes)
{
    const struct sbn_view *x = &tensors->views[SBN_X];
    bool aligned = (tensors->channels == 1 || x->channel_stride % lanes == 0) &&
                   (tensors->sizes[1] == 1 || x->strides[1] % lanes == 0);
    return divide_up(tensors->sizes[0] + (aligned ? 0 : lanes - 1), lanes);
}

/* A strided tensor is walked as lines of one value. */
static struct sbn_cuda_plan plan_planes(const struct sbn_tensors *tensors, struct goal goal)
{
    struct sbn_cuda_plan plan = {.arrangement = tensors->arrangement,
                                 .fold = 1,
                                 .run = 1,
                                 .lines = tensors->count,
                                 .line_packs = 1,
                                 .team = 1};
    if (tensors->arrangement == SBN_PLANES && tensors->count > 0) {
        plan.lines = tensors->sizes[1];
        plan.line_packs = packs_in_plane(tensors, goal.lanes);
    }
    int64_t packs = plan.lines * plan.line_packs;
    while (plan.team < SBN_CUDA_THREADS && plan.team < packs)
        plan.team *= 2;
    /* With channels to spare, give each thread enough to keep several loads in flight. */
    while (plan.team > 1 && packs / plan.team < SBN_CUDA_PACKS_IN_FLIGHT &&
           tensors->channels * plan.team / SBN_CUDA_THREADS >= FEWEST_WAVES * goal.resident)
        plan.team /= 2;
    while (plan.team > 1 && goal.pass == SBN_CUDA_BOTH_PASSES &&
           divide_up(tensors->channels, SBN_CUDA_THREADS / plan.team) > goal.resident)
        plan.team /= 2;

    plan.members = plan.team;
    plan.tile_columns = plan.tile_channels = SBN_CUDA_THREADS / plan.team;
    plan.tiles = (int)divide_up(tensors->channels, plan.tile_channels);
    plan.splits = choose_splits(tensors, goal, plan.tiles, divide_up(packs, plan.team));
    int64_t step = (int64_t)plan.team * plan.splits;
    int64_t last_step = (packs - 1) / step * step;
    plan.step = (struct sbn_cuda_distance){step / plan.line_packs, step % plan.line_packs};
    plan.last_step =
        (struct sbn_cuda_distance){last_step / plan.line_packs, last_step % plan.line_packs};
    return plan;
}

static bool is_regular(const struct sbn_tensors *tensors, const struct sbn_cuda_plan *plan,
                       int lanes)
{
    /* With room for steps past the end, and for strides in bytes. */
    enum { SMALL = 1 << 27 };
    bool rows = plan->arrangement == SBN_ROWS;
    int64_t length = rows ? (int64_t)plan->fold * plan->run * tensors->channels : tensors->sizes[0];
    if (tensors->arrangement == SBN_STRIDED || length % lanes || tensors->count % plan->fold ||
        plan->lines > SMALL || plan->line_packs > SMALL)
        return false;
    for (int role = 0; role < SBN_ROLES; role++) {
        const struct sbn_view *view = &tensors->views[role];
        int64_t line_stride = plan->lines > 1 ? sbn_cuda_line_stride(tensors, plan, role) : 0;
        int64_t channel_stride = rows || tensors->channels == 1 ? 0 : view->channel_stride;
        if (view->data && ((uintptr_t)view->data % SBN_CUDA_PACK_BYTES || line_stride % lanes ||
                           channel_stride % lanes || llabs(line_stride) > SMALL))
            return false;
    }
    /* A pack's bytes of the mask are one aligned load too. */
    const struct sbn_view *mask = &tensors->mask;
    return rows || !mask->data ||
           ((uintptr_t)mask->data % lanes == 0 &&
            (plan->lines == 1 || mask->strides[1] % lanes == 0));
}

static int count_update_blocks(const struct sbn_layer *layer)
{
    int for_all_channels = (int)divide_up(layer->tensors.channels, SBN_CUDA_THREADS);
    if (layer->coefficients || layer->earlier.mean || sbn_saves_parameters(layer))
        return for_all_channels;
    if (layer->earlier.batches)
        return 1;
    if (!layer->training || layer->backward)
        return 0;
    return layer->running_mean ? for_all_channels : layer->batches != NULL;
}

/* How many of the tiles' blocks can run at once. One too many would make a second wave. So this
 * leaves room for a kernel's other blocks, and backward for the all-reduce of the gradients. */
static int count_resident(const struct sbn_layer *layer, int multiprocessors, int update_blocks)
{
    if (layer->backward)
        multiprocessors -= MIN(COLLECTIVE_MULTIPROCESSORS, multiprocessors / COLLECTIVE_SHARE);
    int places = multiprocessors * SBN_CUDA_BLOCKS_PER_MULTIPROCESSOR;
    return places - MAX(1, MIN(update_blocks, places / UPDATE_SHARE));
}

static struct sbn_cuda_plan plan_tiles(const struct sbn_tensors *tensors, struct goal goal)
{
    if (tensors->arrangement == SBN_ROWS)
        return plan_rows(tensors, goal);
    int width = width_as_rows(tensors, goal.lanes);
    if (width == 0)
        return plan_planes(tensors, goal);
    struct sbn_cuda_plan images = {.fold = 1,
                                   .run = (int)tensors->sizes[0],
                                   .team = width,
                                   .lines = tensors->sizes[1],
                                   .line_packs =
                                       tensors->sizes[0] * tensors->channels / goal.lanes};
    return tile_rows(tensors, goal, images);
}

/* Adders are within a warp, and there are enough for every channel of the tile. */
static int count_adder_bits(int channels, int terms)
{
    int bits = 0;
    while (1 << bits < MIN(terms, SBN_CUDA_WARP) && channels << (bits + 1) <= SBN_CUDA_THREADS)
        bits++;
    return bits;
}

static struct sbn_cuda_reciprocal reciprocal_of(int divisor)
{
    return (struct sbn_cuda_reciprocal){UINT32_MAX / (uint32_t)divisor};
}

struct sbn_cuda_plan sbn_cuda_make_plan(const struct sbn_layer *layer, int multiprocessors,
                                        enum sbn_cuda_pass pass)
{
    const struct sbn_tensors *tensors = &layer->tensors;
    int update_blocks = pass == SBN_CUDA_BOTH_PASSES ? 0 : count_update_blocks(layer);
    struct goal goal = {pass, SBN_CUDA_PACK_BYTES / sbn_dtype_size(tensors->dtype),
                        count_resident(layer, multiprocessors, update_blocks)};
    struct sbn_cuda_plan plan = plan_tiles(tensors, goal);
    plan.update_blocks = update_blocks;
    plan.regular = is_regular(tensors, &plan, goal.lanes);
    plan.member_adder_bits = count_adder_bits(plan.tile_channels, plan.members);
    plan.split_adder_bits = count_adder_bits(plan.tile_channels, plan.splits);
    plan.per_tiles = reciprocal_of(plan.tiles);
    plan.per_team = reciprocal_of(plan.team);
    plan.per_run = reciprocal_of(plan.run);
    plan.per_tile_channels = reciprocal_of(plan.tile_channels);
    return plan;
}

static int64_t count_bytes_read_twice(const struct sbn_layer *layer)
{
    const struct sbn_tensors *tensors = &layer->tensors;
    int count = layer->backward ? 2 : 1;
    if (!sbn_can_gate_once(layer))
        count += !!tensors->views[SBN_GATE].data + !!tensors->views[SBN_FORK].data;
    return tensors->count * tensors->channels * sbn_dtype_size(tensors->dtype) * count;
}

bool sbn_cuda_plan_one_launch(const struct sbn_layer *layer, int multiprocessors, int cache_bytes,
                              struct sbn_cuda_plan *plan)
{
    if (layer->tensors.channels > SBN_CUDA_MAX_RELAYED_CHANNELS ||
        count_bytes_read_twice(layer) > cache_bytes)
        return false;
    *plan = sbn_cuda_make_plan(layer, multiprocessors, SBN_CUDA_BOTH_PASSES);
    return plan->tiles * plan->splits <=
           MIN(count_resident(layer, multiprocessors, 0), SBN_CUDA_MAX_WAITING_BLOCKS);
}
