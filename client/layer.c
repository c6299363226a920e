/* The whole layer: its entry points, and its course on the host. */
#include "client/drain.h"
#include "client/environment.h"
#include "client/exchange.h"
#include "client/gpu.h"
#include "kernels/cpu/channels.h"
#include "kernels/cpu/mask.h"
#include "proto/util/text.h"

syncbn_status syncbn_kernels(const char **cpu, int *cuda_version)
{
    const struct sbn_cpu_variant *variant = NULL;
    sbn_status status = cpu ? sbn_choose_cpu_variant(&variant) : SBN_OK;
    if (variant)
        *cpu = variant->name;
    if (cuda_version)
        *cuda_version = sbn_gpu_cuda_version();
    return sbn_public(status);
}

syncbn_layer syncbn_layer_init(const char *name, size_t channels)
{
    return (syncbn_layer){
        .name = name, .channels = channels, .training = true, .eps = 1e-5, .momentum = 0.1};
}

/* The kernels work in the segment itself. */
static sbn_status post_on_host(syncbn_group *group, const struct sbn_layer_call *call, bool waits)
{
    const struct sbn_layer *layer = &call->layer;
    const struct sbn_cpu cpu = call->cpu;
    uint32_t channels = call->request.channels;
    struct sbn_slot *request;
    sbn_status status = sbn_exchange_begin(group, &call->request, &request);
    if (status)
        return status;
    if (layer->saved_valid && !layer->backward)
        *layer->saved_valid = (double)layer->valid;
    double *sum = sbn_array(request, channels, SBN_SUM);
    if (layer->backward)
        sbn_cpu_backward_sums(cpu, layer, sum, sbn_array(request, channels, SBN_DOT));
    else if (layer->valid > 0)
        sbn_cpu_moments(cpu, layer, sum, sbn_array(request, channels, SBN_SUMSQ),
                        sbn_array(request, channels, SBN_SHIFT));
    sbn_exchange_post(group, waits);
    return SBN_OK;
}

static sbn_status finish_on_host(syncbn_group *group, const struct sbn_layer_call *call)
{
    const struct sbn_layer *layer = &call->layer;
    const struct sbn_cpu cpu = call->cpu;
    uint32_t channels = call->request.channels;
    sbn_status status = sbn_exchange_wait(group);
    if (status)
        return status;

    struct sbn_slot *reply = &group->segment->reply;
    if (layer->backward) {
        sbn_cpu_transform(cpu, layer, sbn_array(reply, channels, SBN_SUM),
                          sbn_array(reply, channels, SBN_DOT), reply->header.count);
    } else {
        sbn_keep_statistics(layer, reply->header.count, sbn_array(reply, channels, SBN_MEAN),
                            sbn_array(reply, channels, SBN_INVSTD),
                            sbn_array(reply, channels, SBN_VARIANCE));
        sbn_cpu_transform(cpu, layer, NULL, NULL, 0);
    }
    return SBN_OK;
}

static void evaluate_on_host(struct sbn_cpu cpu, const struct sbn_layer *layer)
{
    if (sbn_needs_reduce(layer))
        sbn_cpu_backward_sums(cpu, layer, NULL, NULL);
    sbn_start_from_earlier(layer);
    sbn_cpu_transform(cpu, layer, NULL, NULL, 0);
}

static bool is_collective(const syncbn_group *group, const syncbn_layer *layer)
{
    return layer ? layer->training : group != NULL;
}

static sbn_status run_admitted(syncbn_group *group, const struct sbn_layer_call *call,
                               enum sbn_halves halves)
{
    if (call->device == SYNCBN_CUDA)
        return sbn_gpu_run(group, call, halves);
    const bool waits = halves & SBN_SECOND_HALF;
    sbn_status status = halves & SBN_FIRST_HALF ? post_on_host(group, call, waits) : SBN_OK;
    return !status && waits ? finish_on_host(group, call) : status;
}

static sbn_status admit_on_host(struct sbn_layer_call *call)
{
    const struct sbn_cpu_variant *variant = NULL;
    sbn_status status = sbn_choose_cpu_variant(&variant);
    if (status)
        return status;
    call->cpu.kernels = variant->kernels;
    if (call->layer.tensors.mask.data && sbn_needs_reduce(&call->layer))
        sbn_count_values(call, sbn_count_valid(&call->layer.tensors));
    return SBN_OK;
}

/* `described` is what came of checking the arguments. */
static sbn_status run_layer(syncbn_group *group, bool collective, struct sbn_layer_call *call,
                            sbn_status described, enum sbn_halves halves)
{
    sbn_status status = SBN_OK;
    if (collective)
        status = sbn_exchange_allowed(group);
    else if (group)
        status = sbn_group_usable(group);
    if (status)
        return status;

    status = described;
    if (!status)
        status = call->device == SYNCBN_CUDA ? sbn_gpu_admit(group, &call->layer, call->stream)
                                             : admit_on_host(call);
    if (status)
        return collective ? sbn_exchange_reject(group) : status;
    if (collective || call->device == SYNCBN_CUDA)
        return run_admitted(group, call, halves);
    evaluate_on_host(call->cpu, &call->layer);
    return SBN_OK;
}

syncbn_status syncbn_forward_fused(syncbn_group *group, const syncbn_layer *layer,
                                   const syncbn_batch *batch, const syncbn_forward_args *args,
                                   const syncbn_fusion *fusion)
{
    struct sbn_layer_call call;
    sbn_status described = sbn_describe_forward(&call, layer, batch, args, fusion);
    return sbn_public(
        run_layer(group, is_collective(group, layer), &call, described, SBN_BOTH_HALVES));
}

syncbn_status syncbn_forward(syncbn_group *group, const syncbn_layer *layer,
                             const syncbn_batch *batch, const syncbn_forward_args *args)
{
    return syncbn_forward_fused(group, layer, batch, args, NULL);
}

syncbn_status syncbn_recompute(const syncbn_layer *layer, const syncbn_batch *batch,
                               const syncbn_forward_args *args, const syncbn_fusion *fusion)
{
    struct sbn_layer_call call;
    sbn_status described = sbn_describe_forward(&call, layer, batch, args, fusion);
    /* As in eval, but with the saved statistics. */
    call.layer.training = false;
    return sbn_public(run_layer(NULL, false, &call, described, SBN_BOTH_HALVES));
}

syncbn_status syncbn_backward_fused(syncbn_group *group, const syncbn_layer *layer,
                                    const syncbn_batch *batch, const syncbn_backward_args *args,
                                    const syncbn_fusion *fusion)
{
    struct sbn_layer_call call;
    sbn_status described = sbn_describe_backward(&call, layer, batch, args, fusion);
    return sbn_public(
        run_layer(group, is_collective(group, layer), &call, described, SBN_BOTH_HALVES));
}

syncbn_status syncbn_backward(syncbn_group *group, const syncbn_layer *layer,
                              const syncbn_batch *batch, const syncbn_backward_args *args)
{
    return syncbn_backward_fused(group, layer, batch, args, NULL);
}

syncbn_status syncbn_backward_post(syncbn_group *group, const syncbn_layer *layer,
                                   const syncbn_batch *batch, const syncbn_backward_args *args,
                                   const syncbn_fusion *fusion)
{
    struct sbn_layer_call call;
    sbn_status status = sbn_describe_backward(&call, layer, batch, args, fusion);
    if (!status && !call.layer.training)
        status = client_fail(SBN_ERR_ARGUMENT,
                             "layer \"%s\" is in eval, and posts nothing; call syncbn_backward",
                             SBN_PRINTABLE(layer->name));
    status = run_layer(group, true, &call, status, SBN_FIRST_HALF);
    if (!status) {
        group->pending.call = SBN_BACKWARD_POSTED;
        group->pending.backward = call;
    }
    return sbn_public(status);
}

syncbn_status syncbn_backward_wait(syncbn_group *group)
{
    sbn_status status = sbn_exchange_check_posted(group, SBN_BACKWARD_POSTED);
    if (status)
        return sbn_public(status);
    group->pending.call = SBN_NOTHING_POSTED;
    return sbn_public(run_admitted(group, &group->pending.backward, SBN_SECOND_HALF));
}

syncbn_status syncbn_backward_is_wanted(syncbn_group *group, bool *wanted)
{
    if (!wanted)
        return sbn_public(client_fail(SBN_ERR_ARGUMENT, "the place for the answer is NULL"));
    if (sbn_exchange_allowed(group) || sbn_drain(group))
        return sbn_public(sbn_thread_error()->status);
    const struct sbn_segment *segment = group->segment;
    *wanted = segment->reply.header.wants_backward;
    /* On the host, a failure since then is the next call's. */
    return sbn_public(group->gpu ? sbn_group_failure(group) : SBN_OK);
}

syncbn_status syncbn_prepare_cuda(syncbn_group *group)
{
    sbn_status status = sbn_group_usable(group);
    return sbn_public(status ? status : sbn_gpu_attach(group));
}
