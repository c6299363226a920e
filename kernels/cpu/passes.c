#include "kernels/cpu/passes.h"

#include "kernels/cpu/as_rows.h"
#include "kernels/cpu/channels.h"
#include "kernels/cpu/mask.h"
#include "kernels/cpu/strided.h"
#include "proto/util/atomic.h"

#include <sched.h>

static void run_kernel(const struct sbn_cpu_kernels *kernels, const struct sbn_tile *tile)
{
    const bool reduces = tile->sum;
    sbn_cpu_kernel *kernel = reduces ? kernels->reduce : kernels->transform;
    if (kernels == &sbn_reference_kernels)
        kernel(tile);
    else if (tile->tensors.arrangement == SBN_STRIDED)
        sbn_run_strided(kernel, tile);
    else if (tile->tensors.arrangement == SBN_ROWS)
        sbn_run_rows(kernel, tile);
    else if (sbn_has_short_planes(&tile->tensors, reduces))
        sbn_run_short_planes(kernel, tile);
    else
        sbn_run_planes(kernel, tile);
}

/* Whether the reduction stores the gated gradient, and if so the layer that has a place for it. A
 * fork's sum, or a derivative with an exponential, is worth keeping in grad_x until the transform
 * overwrites it. */
static bool gates_once(const struct sbn_layer *layer, struct sbn_layer *storing)
{
    *storing = *layer;
    struct sbn_view *views = storing->tensors.views;
    if (!views[SBN_GATED].data &&
        (views[SBN_FORK].data || sbn_has_exponential(layer->activation.kind)))
        views[SBN_GATED] = views[SBN_RESULT];
    return sbn_can_gate_once(storing);
}

struct reduction {
    const struct sbn_cpu_kernels *kernels;
    const struct sbn_layer *layer;
    struct sbn_tensors tensors; /* those of the layer that this pass reads or writes */
    const double *shift;        /* in forward */
    double *sum, *dot;          /* may be NULL */

    /* A block's pieces add up here, one after another. */
    int turn;
    double so_far[2][SBN_TILE_CHANNELS];
};

static void add_in_turn(struct reduction *pass, const struct sbn_task *task, double *sum,
                        double *dot)
{
    while (sbn_load_seq_cst(&pass->turn) != task->number)
        sched_yield();
    for (int c = 0; c < task->tensors.channels; c++) {
        pass->so_far[0][c] = sum[c] += task->is_first_piece ? 0 : pass->so_far[0][c];
        pass->so_far[1][c] = dot[c] += task->is_first_piece ? 0 : pass->so_far[1][c];
    }
    sbn_store_release(&pass->turn, task->number + 1);
}

/* Sums a whole channel again, which has the table's given entry: in fp64 if fp32 could not hold its
 * sums, or else about its mean. */
static struct sbn_sums sum_again(const struct reduction *pass, struct sbn_table *table, int entry,
                                 int channel, struct sbn_sums flawed)
{
    enum sbn_flaw flaw = sbn_flaw_of(pass->layer, flawed);
    if (flaw == SBN_NO_FLAW)
        return flawed;
    struct sbn_sums sums = {0, 0};
    struct sbn_tile tile = {pass->layer, pass->tensors, table, entry, &sums.sum, &sums.dot, NULL};
    sbn_slice(&tile.tensors, channel, 1);
    tile.tensors.views[SBN_GATED].data = NULL;
    sbn_arrange(&tile.tensors);
    if (flaw == SBN_OUT_OF_RANGE || !pass->shift) {
        run_kernel(&sbn_reference_kernels, &tile);
        return sums;
    }
    const double count = (double)pass->layer->valid, shift = pass->shift[channel];
    const float mean = (float)(shift + flawed.sum / count);
    table->of[SBN_CENTER].floats[entry] = mean;
    run_kernel(pass->kernels, &tile);
    const double moved = mean - shift;
    struct sbn_sums about_shift = {sums.sum + count * moved,
                                   sums.dot + moved * (2 * sums.sum + count * moved)};
    return isfinite(about_shift.dot) ? about_shift : flawed;
}

static void finish_block(const struct reduction *pass, struct sbn_table *table, int first,
                         int channels, double *sum, double *dot)
{
    const struct sbn_layer *layer = pass->layer;
    if (pass->kernels != &sbn_reference_kernels && sbn_has_flaws(layer, channels, sum, dot)) {
        for (int c = 0; c < channels; c++) {
            struct sbn_sums sums =
                sum_again(pass, table, c, first + c, (struct sbn_sums){sum[c], dot[c]});
            sum[c] = sums.sum;
            dot[c] = sums.dot;
        }
    }
    if (layer->backward) {
        sbn_center_dots(layer, first, channels, sum, dot);
        sbn_keep_parameter_gradients(layer, first, channels, sum, dot);
    }
    if (pass->sum) {
        memcpy(pass->sum + first, sum, channels * sizeof *sum);
        memcpy(pass->dot + first, dot, channels * sizeof *dot);
    }
}

static void reduce_task(const struct sbn_task *task, void *context)
{
    struct reduction *pass = context;
    const int first = task->first_channel, channels = task->tensors.channels;
    struct sbn_table table;
    double sum[SBN_TILE_CHANNELS], dot[SBN_TILE_CHANNELS];
    memset(sum, 0, channels * sizeof *sum);
    memset(dot, 0, channels * sizeof *dot);
    if (task->tensors.count > 0) {
        if (pass->shift)
            sbn_fill_for_moments(&table, task->tensors.dtype, channels, pass->shift + first);
        else
            sbn_fill_for_sums(&table, pass->layer, first, channels);
        run_kernel(pass->kernels,
                   &(struct sbn_tile){pass->layer, task->tensors, &table, 0, sum, dot, NULL});
    }
    if (!task->is_first_piece || !task->is_last_piece)
        add_in_turn(pass, task, sum, dot);
    if (task->is_last_piece)
        finish_block(pass, &table, first, channels, sum, dot);
}

static void run_reduction(struct sbn_cpu cpu, const struct sbn_layer *layer, const double *shift,
                          double *sum, double *dot)
{
    struct sbn_layer storing;
    /* Field by field, since an initializer would clear the tables. */
    struct reduction pass;
    pass.kernels = cpu.kernels;
    pass.layer = layer;
    pass.tensors = layer->tensors;
    pass.shift = shift;
    pass.sum = sum;
    pass.dot = dot;
    pass.turn = 0;
    struct sbn_view *views = pass.tensors.views;
    views[SBN_RESULT].data = views[SBN_GATED].data = NULL;
    if (!layer->backward)
        views[SBN_ADDEND].data = NULL;
    else if (gates_once(layer, &storing))
        views[SBN_GATED] = storing.tensors.views[SBN_GATED];
    sbn_run_tasks(&pass.tensors, true, cpu.threads, reduce_task, &pass);
}

void sbn_cpu_moments(struct sbn_cpu cpu, const struct sbn_layer *layer, double *sum, double *sumsq,
                     double *shift)
{
    sbn_choose_shifts(&layer->tensors, shift);
    run_reduction(cpu, layer, shift, sum, sumsq);
}

void sbn_cpu_backward_sums(struct sbn_cpu cpu, const struct sbn_layer *layer, double *sum,
                           double *dot)
{
    run_reduction(cpu, layer, NULL, sum, dot);
}

struct transformation {
    const struct sbn_cpu_kernels *kernels;
    const struct sbn_layer *layer;
    struct sbn_totals totals;
};

static void transform_task(const struct sbn_task *task, void *context)
{
    const struct transformation *pass = context;
    struct sbn_table table;
    sbn_fill_for_transform(&table, pass->layer, task->first_channel, task->tensors.channels,
                           pass->totals);
    run_kernel(pass->kernels,
               &(struct sbn_tile){pass->layer, task->tensors, &table, 0, NULL, NULL, NULL});
}

void sbn_cpu_transform(struct sbn_cpu cpu, const struct sbn_layer *layer, const double *total_sum,
                       const double *total_dot, uint64_t total_count)
{
    struct transformation pass = {
        cpu.kernels, layer, {total_sum, total_dot, total_count ? 1 / (double)total_count : 0}};
    if (layer->coefficients)
        sbn_keep_coefficients(layer, pass.totals);
    struct sbn_layer rest;
    if (layer->backward && gates_once(layer, &rest)) {
        rest = sbn_after_gating(&rest);
        pass.layer = &rest;
    }
    if (sbn_needs_transform(pass.layer))
        sbn_run_tasks(&pass.layer->tensors, false, cpu.threads, transform_task, &pass);
}
