/* An authenticated, encrypted stream of frames between two daemons. No I/O.
 *
 * Each side opens with a fixed hello that holds a fresh X25519 key. The session's keys hash the
 * result of the key exchange under the cluster key, so only its holders can get them, and a later
 * theft of it opens no recording. A frame's length is sealed apart from its contents: nothing from
 * a stranger is ever parsed, or decides how much memory is taken. This never changes; the versions
 * are agreed inside it. */
#pragma once

#include "daemon/common/key_file.h"
#include "daemon/peers/wire.h"

enum {
    CHANNEL_HELLO_SIZE = 8 + 32,
    CHANNEL_TAG_SIZE = 16,
    CHANNEL_OVERHEAD = sizeof(uint32_t) + 2 * CHANNEL_TAG_SIZE,
};

struct channel_direction {
    uint8_t key[32];
    uint64_t counter;
};

struct channel {
    const uint8_t *cluster_key;
    bool dialled;
    uint8_t secret[32];
    uint8_t hello[CHANNEL_HELLO_SIZE]; /* to be sent first */
    struct channel_direction in, out;

    enum { AWAITS_HELLO, AWAITS_LENGTH, AWAITS_CONTENTS } state;
    uint8_t small[CHANNEL_HELLO_SIZE];
    uint8_t *large; /* owned */
    size_t have, need;
};

enum channel_event {
    CHANNEL_NEEDS_MORE,
    CHANNEL_KEYED, /* frames may be sealed now, though the peer has proven nothing yet */
    CHANNEL_FRAME,
    /* After these the channel is useless. */
    CHANNEL_STRANGER,
    CHANNEL_WRONG_KEY,
    CHANNEL_CORRUPT,
};

/* libsodium must have been started. */
void channel_open(struct channel *channel, const uint8_t *cluster_key, bool dialled);
void channel_close(struct channel *channel);

/* Writes `size` + CHANNEL_OVERHEAD bytes. */
void channel_seal(struct channel *channel, const uint8_t *frame, uint32_t size, uint8_t *sealed);

/* Takes bytes from the front of `input` until something happens. A frame lasts until the next call.
 */
enum channel_event channel_read(struct channel *channel, struct span *input, uint32_t largest,
                                struct span *frame);
