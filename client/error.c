#include "client/error.h"

#include <assert.h>

/* The public header stands alone, so it repeats what proto defines. */
#define SAME_CODE(name, text) static_assert((int)SYNCBN_ERR_##name == (int)SBN_ERR_##name, text);
SBN_FAILURES(SAME_CODE)
static_assert(SYNCBN_ID_MAX == SBN_ID_MAX, "public limit");
static_assert(SYNCBN_LAYER_MAX == SBN_LAYER_MAX, "public limit");
static_assert(SYNCBN_MAX_CHANNELS == SBN_MAX_CHANNELS, "public limit");

struct sbn_error *sbn_thread_error(void)
{
    static _Thread_local struct sbn_error error;
    return &error;
}

const char *syncbn_last_error(void)
{
    return sbn_thread_error()->text;
}

const char *syncbn_status_name(syncbn_status status)
{
    return sbn_status_name(status);
}
