/* Dispatches: decoded, and then handed to the daemons of a cluster on simulated time. An input is a
 * series of a control byte, a length and a dispatch's type and body. The control byte says who gets
 * it, when, and how much of the real group's header it has. */
#include "tests/fuzz/fuzz.h"
#include "tests/model/world.h"

enum { NODES = 2, MOST_DISPATCHES = 6 };

static bool decode(struct dispatch *dispatch, const uint8_t *bytes, size_t size)
{
    static struct dispatch_room rooms[2];
    static uint8_t again[DISPATCH_MAX];
    struct dispatch twin;
    if (!dispatch_decode(dispatch, &rooms[0], bytes, size))
        return false;
    HOLDS(dispatch_decode(&twin, &rooms[1], again, dispatch_encode(dispatch, again)));
    return true;
}

static void inject(uint8_t control, const uint8_t *data, size_t size)
{
    static uint8_t bytes[DISPATCH_MAX];
    int node = control & 1;
    const struct group *group = world.nodes[node].server.groups;
    struct dispatch dispatch = {.type = DISPATCH_RUN, .id = WORLD_ID};
    if (group && !(control & 4))
        dispatch = group_dispatch(group, DISPATCH_RUN);
    size_t header = dispatch_encode(&dispatch, bytes);
    take(&data, &size, bytes, 1);
    /* Zeros are valid in most fields, so a body need only give those that matter. */
    take(&data, &size, bytes + header, 4096);
    if (decode(&dispatch, bytes, header + 4096))
        links_inject(node, control & 2, &dispatch);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct dispatch dispatch;
    decode(&dispatch, data, size);
    world_begin(0, NODES);
    world.checks_replies = false;
    ranks_start_job(0, 3, (const int[]){0, 1, 1}, 3);
    for (int i = 0; i < MOST_DISPATCHES && size > 2; i++) {
        uint8_t control, length, body[UINT8_MAX];
        take(&data, &size, &control, 1);
        take(&data, &size, &length, 1);
        take(&data, &size, body, length);
        for (int steps = 3 * (control >> 3); steps > 0; steps--)
            world_step(world.now + SBN_SECOND);
        inject(control, body, length);
    }
    for (int steps = 0; steps < 40; steps++)
        world_step(world.now + SBN_SECOND);
    world_end();
    return 0;
}
