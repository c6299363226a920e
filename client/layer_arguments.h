/* Checks a layer call's public arguments, and puts them in the kernels' terms. */
#pragma once

#include "client/error.h"
#include "kernels/cpu/passes.h"
#include "proto/segment.h"

struct sbn_layer_call {
    struct sbn_layer layer;
    struct sbn_header request;
    syncbn_device device;
    void *stream;
    struct sbn_cpu cpu; /* the caller chooses its kernels */
};

/* The part of a call to run. Its first half ends with the post. */
enum sbn_halves { SBN_FIRST_HALF = 1, SBN_SECOND_HALF = 2, SBN_BOTH_HALVES = 3 };

sbn_status sbn_describe_forward(struct sbn_layer_call *call, const syncbn_layer *layer,
                                const syncbn_batch *batch, const syncbn_forward_args *args,
                                const syncbn_fusion *fusion);

sbn_status sbn_describe_backward(struct sbn_layer_call *call, const syncbn_layer *layer,
                                 const syncbn_batch *batch, const syncbn_backward_args *args,
                                 const syncbn_fusion *fusion);

/* A description counts every position as valid. Only the batch's device can read a mask. */
void sbn_count_values(struct sbn_layer_call *call, int64_t valid);
