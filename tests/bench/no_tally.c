/* Takes the place of daemon/worker/tally.c, in a worker that the real one is compared with. */
#include "daemon/worker/tally.h"

bool tally_values(const struct hub *hub, const struct partial *total)
{
    return false;
}

void tally_times(const struct hub *hub, uint64_t now) {}
