/* When a group gives up its fabric for TCP. The node judges its worker's crashes by this rule, and
 * the coordinator all else. */
#pragma once

#include <stdbool.h>

enum setback_kind {
    SETBACK_CRASH,      /* of a worker */
    SETBACK_HANG,       /* of a worker */
    SETBACK_CONNECTION, /* a worker has lost one, or could not make one */
    SETBACK_TIMEOUT,    /* of a phase, or of an exchange that all ranks have posted */
};

struct setback {
    enum setback_kind kind;
    bool has_opened, has_connected; /* the workers concerned */
    int in_a_row;                   /* with no exchange in between, including this one */
};

bool points_to_the_fabric(struct setback setback);
