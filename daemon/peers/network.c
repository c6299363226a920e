/* Makes peers of links, and dispatches of frames. What this daemon sends to itself is encoded and
 * queued like the rest, so a group on one node takes the same path as any other. */
#include "daemon/common/log.h"
#include "daemon/peers/roll.h"
#include "proto/text.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

struct letter {
    struct letter *prev, *next;
    struct entry *from;
    uint32_t size;
    uint8_t bytes[];
};

static void tell_of_change(struct entry *entry)
{
    const struct network_events *events = &entry->network->events;
    events->changed(events->context, &entry->peer);
}

static void on_greeted(void *owner, const struct greeting *greeting)
{
    struct entry *entry = owner;
    struct network *network = entry->network;
    struct peer *peer = &entry->peer;
    if (!peer->dialled) {
        DL_DELETE(network->strangers, entry);
        network->stranger_count--;
        DL_APPEND(network->accepted, entry);
    }
    *peer = (struct peer){.dialled = peer->dialled,
                          .up = true,
                          .is_self = greeting->instance == network->links.greeting.instance,
                          .serial = ++network->serial,
                          .address = link_remote_address(entry->link),
                          .own_address = link_local_address(entry->link)};
    peer->own_address.port = network->cluster->listen.port;
    sbn_printable(peer->host, sizeof peer->host, greeting->host);
    tell_of_change(entry);
}

static bool on_frame(void *owner, struct span frame)
{
    struct entry *entry = owner;
    struct network *network = entry->network;
    struct dispatch dispatch;
    if (!dispatch_decode(&dispatch, &network->room, frame.bytes, frame.size))
        return false;
    network->events.received(network->events.context, &entry->peer, &dispatch);
    return true;
}

static void on_silence(void *owner, uint64_t since)
{
    struct entry *entry = owner;
    entry->peer.silent_since = since;
    tell_of_change(entry);
}

static void on_lost(void *owner, enum link_loss loss, const struct sbn_error *why)
{
    struct entry *entry = owner;
    struct network *network = entry->network;
    struct peer *peer = &entry->peer;
    bool was_up = peer->up;
    entry->link = NULL;
    peer->up = false;
    peer->trouble = *why;
    peer->incompatible = loss == LINK_INCOMPATIBLE;
    if (loss == LINK_BROKEN || loss == LINK_INCOMPATIBLE)
        peer->silent_since = 0;
    if (peer->dialled || was_up)
        tell_of_change(entry);
    if (peer->dialled) {
        dialling_try_again(entry, was_up);
        return;
    }
    if (was_up) {
        DL_DELETE(network->accepted, entry);
    } else {
        listening_complain(network, why->text);
        DL_DELETE(network->strangers, entry);
        network->stranger_count--;
    }
    free(entry);
}

struct peer *peer_dial(struct network *network, const char *address)
{
    if (!*address || !network->cluster || strcmp(address, network->cluster->advertised) == 0)
        return &network->own_coordinator.peer;
    struct entry *entry = dialling_hold(network, address);
    return entry ? &entry->peer : NULL;
}

void peer_release(struct peer *peer)
{
    struct entry *entry = (struct entry *)peer;
    if (entry->dialling)
        dialling_release(entry);
}

void peer_send(struct peer *peer, const struct dispatch *dispatch)
{
    struct entry *entry = (struct entry *)peer;
    struct network *network = entry->network;
    uint32_t size = peer->up ? (uint32_t)dispatch_encode(dispatch, network->encoded) : 0;
    if (size == 0)
        return;
    if (entry->link) {
        link_send(entry->link, network->encoded, size);
        return;
    }
    struct letter *letter = malloc(sizeof *letter + size);
    if (!letter) {
        /* Losing one would leave a group hanging. The next daemon picks them all up. */
        log_error("out of memory");
        _exit(EXIT_FAILURE);
    }
    letter->from = peer->dialled ? &network->own_node : &network->own_coordinator;
    letter->size = size;
    memcpy(letter->bytes, network->encoded, size);
    DL_APPEND(network->letters, letter);
}

bool network_deliver_own(struct network *network)
{
    struct letter *letters = network->letters, *letter, *next;
    network->letters = NULL;
    bool any = letters != NULL;
    DL_FOREACH_SAFE (letters, letter, next) {
        on_frame(letter->from, (struct span){letter->bytes, letter->size});
        free(letter);
    }
    return any;
}

static void add_self(struct network *network, struct entry *entry, bool dialled)
{
    entry->network = network;
    entry->peer = (struct peer){.dialled = dialled, .up = true, .is_self = true, .serial = 1};
    if (network->cluster)
        entry->peer.address = entry->peer.own_address = network->cluster->listen;
    sbn_printable(entry->peer.host, sizeof entry->peer.host, network->links.greeting.host);
}

struct network *network_open(uv_loop_t *loop, const char *host, const struct cluster *cluster,
                             struct network_events events, struct sbn_error *error)
{
    static const struct link_events link_events = {on_greeted, on_frame, on_silence, on_lost};
    struct network *network = sodium_init() < 0 ? NULL : calloc(1, sizeof *network);
    if (!network) {
        sbn_error_set(error, SBN_ERR_SYSTEM, "cannot start libsodium, or out of memory");
        return NULL;
    }
    network->cluster = cluster;
    network->events = events;
    network->serial = 1;
    network->links = (struct link_settings){
        .loop = loop,
        .greeting = {CLUSTER_PROTOCOL_OLDEST, CLUSTER_PROTOCOL_NEWEST, .release = SBN_VERSION},
        .events = &link_events};
    struct greeting *greeting = &network->links.greeting;
    snprintf(greeting->host, sizeof greeting->host, "%s", host);
    add_self(network, &network->own_coordinator, true);
    add_self(network, &network->own_node, false);
    if (!cluster)
        return network;

    network->links.key = cluster->key;
    greeting->port = cluster->listen.port;
    greeting->transport = (uint8_t)cluster->transport;
    randombytes_buf(&greeting->instance, sizeof greeting->instance);
    if (listening_begin(network, error) == SBN_OK)
        return network;
    free(network);
    return NULL;
}

static void close_entries(struct entry *entries)
{
    struct entry *entry, *next;
    DL_FOREACH_SAFE (entries, entry, next) {
        link_close(entry->link);
        free(entry);
    }
}

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

void network_close(struct network *network)
{
    struct letter *letter, *next;
    DL_FOREACH_SAFE (network->letters, letter, next)
        free(letter);
    while (network->dialled)
        dialling_forget(network->dialled);
    close_entries(network->accepted);
    close_entries(network->strangers);
    if (!network->cluster) {
        free(network);
        return;
    }
    uv_close((uv_handle_t *)&network->listening, on_closed);
    close(network->socket);
    close(network->spare);
}
