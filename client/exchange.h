/* One exchange, from the host. */
#pragma once

#include "client/failure.h"
#include "client/request.h"

/* Whether a collective call may start: the group is usable, with no exchange pending. */
sbn_status sbn_exchange_allowed(const syncbn_group *group);

/* Whether the second half of `call` may start. */
sbn_status sbn_exchange_check_posted(const syncbn_group *group, enum sbn_posted call);

/* Records that a collective call ends in this thread's last error, so that ranks that made the same
 * call properly do not wait for this one. Returns that error. */
sbn_status sbn_exchange_reject(syncbn_group *group);

/* Waits for the group's CUDA work, and gives the slot for the payload, with `request` in it. */
sbn_status sbn_exchange_begin(syncbn_group *group, const struct sbn_header *request,
                              struct sbn_slot **slot);

/* Unless the caller `waits` at once, it has other work to do first. */
void sbn_exchange_post(syncbn_group *group, bool waits);

/* Waits for the pending exchange. The reply is in the segment until the next post. */
sbn_status sbn_exchange_wait(syncbn_group *group);

/* Waits for the reply to an exchange that is posted already. The watcher ends it at the timeout. */
sbn_status sbn_exchange_await(syncbn_group *group, uint64_t sequence);
