/* Sitting out: empty requests until every rank makes one, and then catching up on the running
 * statistics. Some rank took part in the last exchange that counted, and so has missed none. */
#include "client/exchange.h"
#include "client/gpu.h"
#include "proto/util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static sbn_status check_layers(const syncbn_layer *layers, size_t count, syncbn_device device)
{
    if (count && !layers)
        return client_fail(SBN_ERR_ARGUMENT, "the layers are NULL");
    if (device != SYNCBN_HOST && device != SYNCBN_CUDA)
        return client_fail(SBN_ERR_ARGUMENT, "the device is %d, which is no syncbn_device", device);
    for (const syncbn_layer *layer = layers; layer < layers + count; layer++) {
        struct sbn_header request;
        if (sbn_make_request(&request, SBN_OP_SUMS, layer->name, layer->channels, 0))
            return sbn_thread_error()->status;
        if (!layer->running_mean || !layer->running_var || layer->running_dtype < SYNCBN_FLOAT32 ||
            layer->running_dtype > SYNCBN_BFLOAT16)
            return client_fail(SBN_ERR_ARGUMENT,
                               "layer \"%s\": catching up needs running_mean, running_var and "
                               "running_dtype",
                               SBN_PRINTABLE(layer->name));
    }
    return SBN_OK;
}

static sbn_status wait_for_the_rest(syncbn_group *group, bool *missed_any)
{
    const struct sbn_header request = {.operation = SBN_OP_SIT_OUT};
    for (*missed_any = false;; *missed_any = true) {
        struct sbn_slot *slot;
        if (sbn_exchange_begin(group, &request, &slot))
            return sbn_thread_error()->status;
        sbn_exchange_post(group, true);
        sbn_status status = sbn_exchange_wait(group);
        if (status || group->segment->reply.header.operation == SBN_OP_SIT_OUT)
            return status;
    }
}

/* The lowest rank that has missed nothing, or -1 if none has missed anything. */
static sbn_status elect_donor(syncbn_group *group, bool missed_any, size_t layers, int *donor)
{
    int size = group->join.size;
    char name[48];
    snprintf(name, sizeof name, "(catching up on %zu layers)", layers);
    struct sbn_header request;
    struct sbn_slot *slot;
    sbn_status status = sbn_make_request(&request, SBN_OP_SUMS, name, size, 0);
    request.arrays = 1;
    request.count = missed_any;
    if (status || sbn_exchange_begin(group, &request, &slot))
        return sbn_thread_error()->status;
    memset(slot->payload, 0, size * sizeof *slot->payload);
    slot->payload[group->join.rank] = missed_any;
    sbn_exchange_post(group, true);
    status = sbn_exchange_wait(group);
    const struct sbn_slot *reply = &group->segment->reply;
    *donor = -1;
    for (int rank = size - 1; rank >= 0 && reply->header.count; rank--)
        *donor = reply->payload[rank] == 0 ? rank : *donor;
    return status;
}

static sbn_status copy(syncbn_group *group, syncbn_device device, void *to, const void *from,
                       size_t size)
{
    if (device == SYNCBN_HOST)
        memcpy(to, from, size);
    else if (sbn_gpu_copy(to, from, size))
        return sbn_group_break(group);
    return SBN_OK;
}

/* A sum with one term is exact. `bounce` has room for one array. */
static sbn_status catch_up(syncbn_group *group, const syncbn_layer *layer, syncbn_device device,
                           bool gives, void *bounce)
{
    enum sbn_dtype dtype = (enum sbn_dtype)layer->running_dtype;
    uint32_t channels = (uint32_t)layer->channels;
    size_t size = layer->channels * sbn_dtype_size(dtype);
    void *arrays[] = {layer->running_mean, layer->running_var};
    int64_t *batches = layer->num_batches_tracked;
    struct sbn_header request;
    struct sbn_slot *slot;
    sbn_status status = sbn_make_request(&request, SBN_OP_SUMS, layer->name, channels, 0);
    request.arrays = gives ? 2 : 0;
    if (status ||
        (gives && batches && copy(group, device, &request.count, batches, sizeof *batches)) ||
        sbn_exchange_begin(group, &request, &slot))
        return sbn_thread_error()->status;
    for (uint32_t array = 0; gives && array < 2; array++) {
        if (copy(group, device, bounce, arrays[array], size))
            return sbn_thread_error()->status;
        for (uint32_t c = 0; c < channels; c++)
            sbn_array(slot, channels, array)[c] = sbn_get(dtype, bounce, c);
    }
    sbn_exchange_post(group, true);
    status = sbn_exchange_wait(group);
    struct sbn_slot *reply = &group->segment->reply;
    for (uint32_t array = 0; !status && array < 2; array++) {
        for (uint32_t c = 0; c < channels; c++)
            sbn_set(dtype, bounce, c, sbn_array(reply, channels, array)[c]);
        status = copy(group, device, arrays[array], bounce, size);
    }
    return status || !batches ? status
                              : copy(group, device, batches, &reply->header.count, sizeof *batches);
}

syncbn_status syncbn_sit_out(syncbn_group *group, const syncbn_layer *layers, size_t count,
                             syncbn_device device)
{
    sbn_status status = sbn_exchange_allowed(group);
    if (status)
        return sbn_public(status);
    void *bounce = malloc(SBN_MAX_CHANNELS * sizeof(double));
    status = bounce ? check_layers(layers, count, device)
                    : client_fail(SBN_ERR_SYSTEM, "out of memory for sitting out");
    bool missed_any;
    int donor = -1;
    if (status)
        sbn_exchange_reject(group);
    else
        status = wait_for_the_rest(group, &missed_any);
    if (!status)
        status = elect_donor(group, missed_any, count, &donor);
    for (size_t i = 0; !status && donor >= 0 && i < count; i++)
        status = catch_up(group, &layers[i], device, donor == group->join.rank, bounce);
    free(bounce);
    return sbn_public(status);
}
