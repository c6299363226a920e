/* This thread's last failure. Client code that returns a failure has put it here. */
#pragma once

#include "proto/status.h"

#include <syncbn/syncbn.h>

struct sbn_error *sbn_thread_error(void);

#define client_fail(status, ...) sbn_fail(sbn_thread_error(), status, __VA_ARGS__)

static inline syncbn_status sbn_public(sbn_status status)
{
    return (syncbn_status)status;
}
