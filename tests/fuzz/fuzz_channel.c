/* The stream from another daemon: a stranger's bytes, and then a key holder's greeting. */
#include "daemon/peers/channel.h"
#include "daemon/peers/greeting.h"
#include "tests/fuzz/fuzz.h"

#include <sodium.h>

static const uint8_t key[CLUSTER_KEY_SIZE];

static void read_from_a_stranger(struct span input)
{
    struct channel channel;
    struct span frame;
    enum channel_event event = CHANNEL_NEEDS_MORE;
    channel_open(&channel, key, false);
    while (input.size > 0 && event < CHANNEL_FRAME)
        event = channel_read(&channel, &input, GREETING_MAX, &frame);
    HOLDS(event != CHANNEL_FRAME && !channel.large);
    channel_close(&channel);
}

static void read_greeting(struct span frame)
{
    struct wire wire = wire_for_reading(frame.bytes, frame.size);
    struct greeting theirs;
    struct sbn_error error;
    wire_greeting(&wire, &theirs);
    if (!wire.failed &&
        !greeting_check(&(struct greeting){.oldest = 1, .newest = 1}, &theirs, theirs.host, &error))
        HOLDS(theirs.oldest <= 1 && theirs.newest >= 1);
}

static void read_from_a_peer(struct span sent)
{
    struct channel ours, theirs;
    struct span frame;
    uint8_t *sealed = malloc(sent.size + CHANNEL_OVERHEAD);
    channel_open(&ours, key, false);
    channel_open(&theirs, key, true);
    channel_read(&ours, &(struct span){theirs.hello, CHANNEL_HELLO_SIZE}, 0, &frame);
    channel_read(&theirs, &(struct span){ours.hello, CHANNEL_HELLO_SIZE}, 0, &frame);
    channel_seal(&theirs, sent.bytes, sent.size, sealed);
    struct span input = {sealed, sent.size + CHANNEL_OVERHEAD};
    bool arrived = channel_read(&ours, &input, GREETING_MAX, &frame) == CHANNEL_FRAME;
    HOLDS(arrived == (sent.size <= GREETING_MAX));
    if (arrived) {
        HOLDS(frame.size == sent.size && memcmp(frame.bytes, sent.bytes, sent.size) == 0);
        read_greeting(frame);
    }
    channel_close(&ours);
    channel_close(&theirs);
    free(sealed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    HOLDS(sodium_init() >= 0);
    read_from_a_stranger((struct span){data, (uint32_t)size});
    read_from_a_peer((struct span){data, (uint32_t)size});
    return 0;
}
