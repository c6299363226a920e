#include "daemon/protocol/fallback.h"

/* A fabric that has connected may still crash at its first exchange, but so may anything else. */
enum { CRASHES_AFTER_CONNECTING = 5 };

bool points_to_the_fabric(struct setback setback)
{
    bool is_of_a_worker = setback.kind == SETBACK_CRASH || setback.kind == SETBACK_HANG;
    if (setback.has_connected)
        return setback.in_a_row >= (is_of_a_worker ? CRASHES_AFTER_CONNECTING : 2);
    /* One lost connection may be a neighbour's crash, unless the worker has no neighbours yet. */
    if (setback.kind == SETBACK_CONNECTION && !setback.has_opened)
        return true;
    return setback.kind == SETBACK_HANG || setback.kind == SETBACK_TIMEOUT || setback.in_a_row > 1;
}
