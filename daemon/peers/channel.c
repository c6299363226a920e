#include "daemon/peers/channel.h"

#include <assert.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static const uint8_t magic[8] = "syncbn\r\n";
enum { SEALED_LENGTH_SIZE = sizeof(uint32_t) + CHANNEL_TAG_SIZE };

static_assert(sizeof magic + crypto_kx_PUBLICKEYBYTES == CHANNEL_HELLO_SIZE, "wire format");
static_assert(crypto_aead_chacha20poly1305_ietf_ABYTES == CHANNEL_TAG_SIZE, "wire format");

struct nonce {
    uint8_t bytes[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];
};

/* Counting them rules out replay and reordering. */
static struct nonce next_nonce(struct channel_direction *direction)
{
    struct nonce nonce = {{0}};
    memcpy(nonce.bytes, &direction->counter, sizeof direction->counter);
    direction->counter++;
    return nonce;
}

void channel_open(struct channel *channel, const uint8_t *cluster_key, bool dialled)
{
    *channel = (struct channel){
        .cluster_key = cluster_key, .dialled = dialled, .need = CHANNEL_HELLO_SIZE};
    memcpy(channel->hello, magic, sizeof magic);
    crypto_kx_keypair(channel->hello + sizeof magic, channel->secret);
}

void channel_close(struct channel *channel)
{
    free(channel->large);
    sodium_memzero(channel, sizeof *channel);
}

static void seal(struct channel *channel, const void *plain, size_t size, uint8_t *sealed)
{
    struct nonce nonce = next_nonce(&channel->out);
    crypto_aead_chacha20poly1305_ietf_encrypt(sealed, NULL, plain, size, NULL, 0, NULL, nonce.bytes,
                                              channel->out.key);
}

void channel_seal(struct channel *channel, const uint8_t *frame, uint32_t size, uint8_t *sealed)
{
    seal(channel, &size, sizeof size, sealed);
    seal(channel, frame, size, sealed + SEALED_LENGTH_SIZE);
}

static bool unseal(struct channel *channel, uint8_t *bytes)
{
    struct nonce nonce = next_nonce(&channel->in);
    return crypto_aead_chacha20poly1305_ietf_decrypt(bytes, NULL, NULL, bytes, channel->need, NULL,
                                                     0, nonce.bytes, channel->in.key) == 0;
}

static void expect(struct channel *channel, int state, size_t size)
{
    channel->state = state;
    channel->have = 0;
    channel->need = size;
}

static enum channel_event take_hello(struct channel *channel)
{
    uint8_t in[crypto_kx_SESSIONKEYBYTES], out[crypto_kx_SESSIONKEYBYTES];
    int (*exchange)(uint8_t *, uint8_t *, const uint8_t *, const uint8_t *, const uint8_t *) =
        channel->dialled ? crypto_kx_client_session_keys : crypto_kx_server_session_keys;
    if (memcmp(channel->small, magic, sizeof magic) != 0 ||
        exchange(in, out, channel->hello + sizeof magic, channel->secret,
                 channel->small + sizeof magic) != 0)
        return CHANNEL_STRANGER;
    crypto_generichash(channel->in.key, sizeof channel->in.key, in, sizeof in, channel->cluster_key,
                       CLUSTER_KEY_SIZE);
    crypto_generichash(channel->out.key, sizeof channel->out.key, out, sizeof out,
                       channel->cluster_key, CLUSTER_KEY_SIZE);
    sodium_memzero(in, sizeof in);
    sodium_memzero(out, sizeof out);
    sodium_memzero(channel->secret, sizeof channel->secret);
    expect(channel, AWAITS_LENGTH, SEALED_LENGTH_SIZE);
    return CHANNEL_KEYED;
}

static enum channel_event take_length(struct channel *channel, uint32_t largest)
{
    uint32_t size;
    if (!unseal(channel, channel->small))
        return channel->in.counter == 1 ? CHANNEL_WRONG_KEY : CHANNEL_CORRUPT;
    memcpy(&size, channel->small, sizeof size);
    channel->large = size <= largest ? malloc(size + CHANNEL_TAG_SIZE) : NULL;
    if (!channel->large)
        return CHANNEL_CORRUPT;
    expect(channel, AWAITS_CONTENTS, size + CHANNEL_TAG_SIZE);
    return CHANNEL_NEEDS_MORE;
}

static enum channel_event take_contents(struct channel *channel, struct span *frame)
{
    assert(channel->large);
    if (!unseal(channel, channel->large))
        return CHANNEL_CORRUPT;
    *frame = (struct span){channel->large, (uint32_t)channel->need - CHANNEL_TAG_SIZE};
    expect(channel, AWAITS_LENGTH, SEALED_LENGTH_SIZE);
    return CHANNEL_FRAME;
}

enum channel_event channel_read(struct channel *channel, struct span *input, uint32_t largest,
                                struct span *frame)
{
    if (channel->state != AWAITS_CONTENTS) {
        free(channel->large);
        channel->large = NULL;
    }
    enum channel_event event = CHANNEL_NEEDS_MORE;
    while (event == CHANNEL_NEEDS_MORE && input->size > 0) {
        uint8_t *into = channel->state == AWAITS_CONTENTS ? channel->large : channel->small;
        uint32_t taken = (uint32_t)MIN(input->size, channel->need - channel->have);
        memcpy(into + channel->have, input->bytes, taken);
        *input = (struct span){input->bytes + taken, input->size - taken};
        channel->have += taken;
        if (channel->have < channel->need)
            break;
        if (channel->state == AWAITS_HELLO)
            event = take_hello(channel);
        else if (channel->state == AWAITS_LENGTH)
            event = take_length(channel, largest);
        else
            event = take_contents(channel, frame);
    }
    return event;
}
