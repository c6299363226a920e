/* The exchanges on their own, for callers that bring their own kernels. */
#include "client/exchange.h"

#include "proto/util/text.h"
#include "proto/util/vectors.h"

#include <math.h>
#include <string.h>

/* In deviations. The sums' rounding then moves invstd by 0.006% for each unit in their last place.
 */
#define FARTHEST_SHIFT 0x1p20

static sbn_status post_arrays(syncbn_group *group, const struct sbn_header *request,
                              const double *const arrays[SBN_MAX_ARRAYS], bool waits)
{
    struct sbn_slot *slot;
    sbn_status status = sbn_exchange_begin(group, request, &slot);
    if (status)
        return status;
    for (uint32_t array = 0; array < SBN_MAX_ARRAYS && array < request->arrays && arrays[array];
         array++)
        memcpy(sbn_array(slot, request->channels, array), arrays[array],
               request->channels * sizeof(double));
    sbn_exchange_post(group, waits);
    group->pending.call = request->operation == SBN_OP_MOMENTS ? SBN_REDUCE_POSTED : SBN_SUM_POSTED;
    return SBN_OK;
}

static void copy_reply(syncbn_group *group, uint64_t *count, double *const arrays[SBN_MAX_ARRAYS])
{
    struct sbn_slot *reply = &group->segment->reply;
    uint32_t channels = group->pending.channels;
    for (uint32_t array = 0; array < SBN_MAX_ARRAYS; array++) {
        if (!arrays[array])
            continue;
        if (array < reply->header.arrays)
            memcpy(arrays[array], sbn_array(reply, channels, array), channels * sizeof(double));
        else
            memset(arrays[array], 0, channels * sizeof(double));
    }
    *count = reply->header.count;
}

static sbn_status describe_moments(struct sbn_header *request, const char *layer,
                                   const syncbn_moments *local, double eps)
{
    if (!local)
        return client_fail(SBN_ERR_ARGUMENT, "the local moments are NULL");
    sbn_status status = sbn_make_request(request, SBN_OP_MOMENTS, layer, local->channels, eps);
    if (status || local->count == 0)
        return status;
    if (!local->sum || !local->sumsq)
        return client_fail(SBN_ERR_ARGUMENT, "the local moments have a count, but their %s is NULL",
                           local->sum ? "sumsq" : "sum");
    request->count = local->count;
    request->arrays = local->shift ? 3 : 2;
    return SBN_OK;
}

static sbn_status check_stats(const syncbn_stats *global)
{
    if (!global || !global->mean || !global->invstd)
        return client_fail(SBN_ERR_ARGUMENT, "the place for the global mean or invstd is NULL");
    return SBN_OK;
}

/* `global` is NULL unless the wait follows at once. */
static sbn_status post_moments(syncbn_group *group, const char *layer, const syncbn_moments *local,
                               double eps, const syncbn_stats *global)
{
    struct sbn_header request;
    sbn_status status = sbn_exchange_allowed(group);
    if (status)
        return status;
    if (describe_moments(&request, layer, local, eps))
        return sbn_exchange_reject(group);
    request.skips_variance = global && !global->variance;
    return post_arrays(group, &request, (const double *[]){local->sum, local->sumsq, local->shift},
                       global);
}

syncbn_status syncbn_reduce_post(syncbn_group *group, const char *layer,
                                 const syncbn_moments *local, double eps)
{
    return sbn_public(post_moments(group, layer, local, eps, NULL));
}

static inline bool is_too_far(double mean, double shift, double invstd)
{
    return fabs(mean - shift) * invstd > FARTHEST_SHIFT;
}

/* With no branch for each channel. */
WIDEST_VECTORS static bool is_any_too_far(size_t channels, const double *mean, const double *shifts,
                                          const double *invstd)
{
    int64_t found = 0;
    for (size_t c = 0; c < channels; c++)
        found |= is_too_far(mean[c], shifts ? shifts[c] : 0, invstd[c]) ? -1 : 0;
    return found;
}

/* Only the group's variance tells whether this rank's sums were precise enough. */
static sbn_status check_precision(syncbn_group *group)
{
    struct sbn_slot *request = sbn_request_slot(group->segment, group->pending.sequence);
    struct sbn_slot *reply = &group->segment->reply;
    /* Nothing cancels where every rank has one value. */
    if (request->header.count < (reply->header.count > (uint64_t)group->join.size ? 1 : 2))
        return SBN_OK;
    uint32_t channels = group->pending.channels;
    const double *mean = sbn_array(reply, channels, 0), *invstd = sbn_array(reply, channels, 1);
    const double *shifts = request->header.arrays > 2 ? sbn_array(request, channels, 2) : NULL;
    if (!is_any_too_far(channels, mean, shifts, invstd))
        return SBN_OK;
    for (uint32_t c = 0; c < channels; c++) {
        double shift = shifts ? shifts[c] : 0;
        if (is_too_far(mean[c], shift, invstd[c])) {
            char layer[SBN_LAYER_MAX] = "";
            memcpy(layer, request->header.layer, request->header.layer_length);
            (void)client_fail(
                SBN_ERR_ARGUMENT,
                "in layer \"%s\", sums around %g cannot determine the variance of channel "
                "%u, whose mean is %g; pass a shift near the data",
                SBN_PRINTABLE(layer), shift, c, mean[c]);
            return sbn_exchange_reject(group);
        }
    }
    return SBN_OK;
}

syncbn_status syncbn_reduce_wait(syncbn_group *group, syncbn_stats *global)
{
    sbn_status status = sbn_exchange_check_posted(group, SBN_REDUCE_POSTED);
    if (!status)
        status = check_stats(global);
    if (!status)
        status = sbn_exchange_wait(group);
    if (!status)
        status = check_precision(group);
    if (!status)
        copy_reply(group, &global->count,
                   (double *[]){global->mean, global->invstd, global->variance});
    return sbn_public(status);
}

syncbn_status syncbn_reduce(syncbn_group *group, const char *layer, const syncbn_moments *local,
                            double eps, syncbn_stats *global)
{
    if (!sbn_exchange_allowed(group) && check_stats(global))
        return sbn_public(sbn_exchange_reject(group));
    sbn_status status = post_moments(group, layer, local, eps, global);
    return status ? sbn_public(status) : syncbn_reduce_wait(group, global);
}

static sbn_status describe_sums(struct sbn_header *request, const char *layer,
                                const syncbn_sums *local)
{
    if (!local)
        return client_fail(SBN_ERR_ARGUMENT, "the local sums are NULL");
    sbn_status status = sbn_make_request(request, SBN_OP_SUMS, layer, local->channels, 0);
    if (status)
        return status;
    if (!local->sum && (local->count || local->dot))
        return client_fail(SBN_ERR_ARGUMENT, "the local sums have a %s, but their sum is NULL",
                           local->count ? "count" : "dot");
    request->count = local->count;
    request->arrays = local->dot ? 2 : local->sum != NULL;
    return SBN_OK;
}

static sbn_status check_totals(const syncbn_totals *global)
{
    if (!global || !global->sum)
        return client_fail(SBN_ERR_ARGUMENT, "the place for the global sum is NULL");
    return SBN_OK;
}

static sbn_status post_sums(syncbn_group *group, const char *layer, const syncbn_sums *local,
                            bool waits)
{
    struct sbn_header request;
    sbn_status status = sbn_exchange_allowed(group);
    if (status)
        return status;
    if (describe_sums(&request, layer, local))
        return sbn_exchange_reject(group);
    return post_arrays(group, &request, (const double *[]){local->sum, local->dot, NULL}, waits);
}

syncbn_status syncbn_sum_post(syncbn_group *group, const char *layer, const syncbn_sums *local)
{
    return sbn_public(post_sums(group, layer, local, false));
}

syncbn_status syncbn_sum_wait(syncbn_group *group, syncbn_totals *global)
{
    sbn_status status = sbn_exchange_check_posted(group, SBN_SUM_POSTED);
    if (!status)
        status = check_totals(global);
    if (!status)
        status = sbn_exchange_wait(group);
    if (!status)
        copy_reply(group, &global->count, (double *[]){global->sum, global->dot, NULL});
    return sbn_public(status);
}

syncbn_status syncbn_sum(syncbn_group *group, const char *layer, const syncbn_sums *local,
                         syncbn_totals *global)
{
    if (!sbn_exchange_allowed(group) && check_totals(global))
        return sbn_public(sbn_exchange_reject(group));
    sbn_status status = post_sums(group, layer, local, true);
    return status ? sbn_public(status) : syncbn_sum_wait(group, global);
}
