/* Chooses the loop for a tile. The common forms have loops of their own, in which the recipe is
 * constant. One more loop looks at the recipe in every step, and takes all other forms. */
#pragma once

#include "kernels/cpu/vector_reduce.h"
#include "kernels/cpu/vector_transform.h"

INLINE void walk(struct recipe recipe, const struct sbn_tile *tile)
{
    if (tile->tensors.arrangement == SBN_ROWS) {
        recipe.rows = true;
        if (recipe.reduces)
            reduce_rows(recipe, tile);
        else
            transform_rows(recipe, tile);
    } else if (recipe.reduces) {
        reduce_planes(recipe, tile);
    } else {
        transform_planes(recipe, tile);
    }
}

INLINE bool is_usual(struct recipe recipe, enum sbn_activation_kind kind, bool masked)
{
    return recipe.activation.kind == kind && recipe.masked == masked && recipe.result_has_x &&
           !recipe.has[SBN_GATE] && !recipe.has[SBN_FORK] && !recipe.has[SBN_GATED] &&
           recipe.has[SBN_ADDEND] == recipe.backward;
}

/* Under its condition this changes nothing, but the compiler sees constants. */
INLINE struct recipe as_usual(struct recipe recipe, enum sbn_activation_kind kind, bool masked)
{
    recipe.activation.kind = kind;
    recipe.masked = masked;
    recipe.result_has_x = true;
    recipe.has[SBN_GATE] = recipe.has[SBN_FORK] = recipe.has[SBN_GATED] = false;
    recipe.has[SBN_ADDEND] = recipe.backward;
    recipe.has[SBN_RESULT] = !recipe.reduces;
    recipe.recomputes = recipe.backward && kind != SBN_IDENTITY;
    return recipe;
}

/* The end of a residual block. Its backward transform is a usual one. */
INLINE bool adds_a_residual(struct recipe recipe, enum sbn_activation_kind kind)
{
    if (recipe.activation.kind != kind || recipe.masked)
        return false;
    return recipe.backward
               ? recipe.reduces && kind == SBN_RELU && !recipe.recomputes && recipe.has[SBN_GATED]
               : recipe.has[SBN_ADDEND];
}

INLINE struct recipe with_a_residual(struct recipe recipe, enum sbn_activation_kind kind)
{
    struct recipe known = as_usual(recipe, kind, false);
    known.recomputes = false;
    known.has[SBN_ADDEND] = true;
    known.has[SBN_GATE] = known.has[SBN_GATED] = recipe.backward;
    known.has[SBN_FORK] = recipe.has[SBN_FORK];
    return known;
}

INLINE void run_pass(enum sbn_dtype dtype, bool reduces, bool backward, const struct sbn_tile *tile)
{
    const struct sbn_layer *layer = tile->layer;
    const struct sbn_view *views = tile->tensors.views;
    struct recipe recipe = {
        .dtype = dtype,
        .reduces = reduces,
        .backward = backward,
        .recomputes = backward && sbn_recomputes(layer),
        .result_has_x = !backward || reduces || sbn_result_has_x(layer),
        .masked = tile->tensors.mask.data,
        .has = {[SBN_X] = true,
                [SBN_ADDEND] = backward || views[SBN_ADDEND].data,
                [SBN_GATE] = backward && views[SBN_GATE].data,
                [SBN_FORK] = backward && views[SBN_FORK].data,
                [SBN_RESULT] = !reduces && (!backward || views[SBN_RESULT].data),
                [SBN_GATED] = backward && views[SBN_GATED].data},
        .activation = {layer->activation.kind, false,
                       broadcast(dtype, layer->activation.negative_slope)}};
    const bool is_common = dtype == SBN_FLOAT32 || dtype == SBN_BFLOAT16;
    if (reduces && !backward) {
        if (recipe.masked)
            walk(as_usual(recipe, SBN_IDENTITY, true), tile);
        else
            walk(as_usual(recipe, SBN_IDENTITY, false), tile);
    } else if (is_usual(recipe, SBN_IDENTITY, false)) {
        walk(as_usual(recipe, SBN_IDENTITY, false), tile);
    } else if (is_common && is_usual(recipe, SBN_IDENTITY, true)) {
        walk(as_usual(recipe, SBN_IDENTITY, true), tile);
    } else if (is_common && is_usual(recipe, SBN_RELU, false)) {
        walk(as_usual(recipe, SBN_RELU, false), tile);
    } else if (is_common && adds_a_residual(recipe, SBN_IDENTITY)) {
        walk(with_a_residual(recipe, SBN_IDENTITY), tile);
    } else if (is_common && adds_a_residual(recipe, SBN_RELU)) {
        walk(with_a_residual(recipe, SBN_RELU), tile);
    } else if (sbn_has_exponential(recipe.activation.kind)) {
        /* Their many constants would crowd the registers of the other activations' loop. */
        recipe.activation.has_exponential = true;
        walk(recipe, tile);
    } else {
        walk(recipe, tile);
    }
}

static void reduce(const struct sbn_tile *tile)
{
    if (tile->layer->backward)
        WITH_DTYPE(tile->tensors.dtype, run_pass, true, true, tile);
    else
        WITH_DTYPE(tile->tensors.dtype, run_pass, true, false, tile);
}

static void transform(const struct sbn_tile *tile)
{
    if (tile->layer->backward)
        WITH_DTYPE(tile->tensors.dtype, run_pass, false, true, tile);
    else
        WITH_DTYPE(tile->tensors.dtype, run_pass, false, false, tile);
}
