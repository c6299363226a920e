#include "client/exchange.h"

#include "client/drain.h"
#include "proto/mailbox.h"
#include "proto/util/atomic.h"
#include "proto/util/text.h"

#include <string.h>

static const char *const call_names[] = {[SBN_REDUCE_POSTED] = "syncbn_reduce",
                                         [SBN_SUM_POSTED] = "syncbn_sum",
                                         [SBN_BACKWARD_POSTED] = "syncbn_backward"};

sbn_status sbn_exchange_allowed(const syncbn_group *group)
{
    sbn_status status = sbn_group_usable(group);
    if (!status && group->pending.call)
        return client_fail(SBN_ERR_STATE, "an exchange is posted already; call %s_wait first",
                           call_names[group->pending.call]);
    return status;
}

sbn_status sbn_exchange_check_posted(const syncbn_group *group, enum sbn_posted call)
{
    sbn_status status = sbn_group_usable(group);
    if (!status && group->pending.call != call)
        return client_fail(SBN_ERR_STATE, "there is nothing to wait for; call %s_post first",
                           call_names[call]);
    return status;
}

sbn_status sbn_exchange_reject(syncbn_group *group)
{
    struct sbn_error why = *sbn_thread_error();
    /* The worker takes the count as this rank's at its next exchange, so earlier ones must be done.
     */
    if (!sbn_drain(group))
        sbn_reject(group->segment, &why, group->doorbell);
    *sbn_thread_error() = why;
    return why.status;
}

syncbn_status syncbn_reject(syncbn_group *group, const char *reason)
{
    if (sbn_exchange_allowed(group))
        return sbn_public(sbn_thread_error()->status);
    /* It may be this thread's last error itself. */
    struct sbn_error why = {.status = SBN_ERR_ARGUMENT};
    sbn_printable(why.text, sizeof why.text, reason ? reason : "no reason given");
    *sbn_thread_error() = why;
    return sbn_public(sbn_exchange_reject(group));
}

sbn_status sbn_exchange_begin(syncbn_group *group, const struct sbn_header *request,
                              struct sbn_slot **slot)
{
    sbn_status status = sbn_drain(group);
    if (!status)
        status = sbn_group_failure(group);
    if (status)
        return status;
    group->pending.channels = request->channels;
    group->pending.sequence = sbn_load_seq_cst(&group->segment->rank.posted) + 1;
    *slot = sbn_request_slot(group->segment, group->pending.sequence);
    memcpy(&(*slot)->header, request, sbn_header_size(request));
    return SBN_OK;
}

void sbn_exchange_post(syncbn_group *group, bool waits)
{
    sbn_leave_hints(group->segment, waits);
    sbn_post(group->segment, group->pending.sequence, group->doorbell);
}

sbn_status sbn_exchange_await(syncbn_group *group, uint64_t sequence)
{
    if (sbn_poll_for_reply(group->segment, sequence, &group->polling))
        return SBN_OK;
    /* A worker may be stopped between publishing the reply and waking this thread. */
    while (!sbn_await_reply(group->segment, sequence,
                            sbn_group_next_check(group, sbn_now() + SBN_WAIT_REPORTS))) {
        if (sbn_is_broken(group->segment))
            return sbn_load_seq_cst(&group->segment->worker.replied) == sequence
                       ? SBN_OK
                       : sbn_group_failure(group);
        if (sbn_group_check_interrupt(group, sbn_thread_error()))
            return sbn_group_break(group);
    }
    return SBN_OK;
}

sbn_status sbn_exchange_wait(syncbn_group *group)
{
    group->pending.call = SBN_NOTHING_POSTED;
    sbn_end_work(group->segment, group->pending.sequence, group->doorbell);
    return sbn_exchange_await(group, group->pending.sequence);
}
