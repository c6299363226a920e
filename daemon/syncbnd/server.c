#include "daemon/syncbnd/server.h"

#include "daemon/syncbnd/connection.h"
#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/partner.h"

#include <sys/param.h>

static void on_dispatch(void *context, struct peer *peer, const struct dispatch *dispatch)
{
    struct server *server = context;
    if (peer->dialled)
        groups_receive(server, peer, dispatch, sbn_now());
    else if (partner_provide(server, peer, dispatch))
        coordinator_receive(&server->coordinator, peer, dispatch, sbn_now());
}

static void on_peer_changed(void *context, struct peer *peer)
{
    struct server *server = context;
    groups_peer_changed(server, peer);
    coordinator_peer_changed(&server->coordinator, peer, sbn_now());
}

static void on_alarm(uv_timer_t *timer) {}

static void think(uv_prepare_t *handle)
{
    enum { MOST_ROUNDS = 16 };
    struct server *server = handle->data;
    uint64_t due_at = 0;
    for (int round = 0; round < MOST_ROUNDS && due_at <= sbn_now(); round++) {
        uint64_t groups_due_at = groups_think(server, sbn_now());
        due_at = coordinator_think(&server->coordinator, sbn_now());
        due_at = network_deliver_own(server->network) ? 0 : MIN(due_at, groups_due_at);
    }
    if (due_at == SBN_NEVER) {
        uv_timer_stop(&server->alarm);
        return;
    }
    uv_update_time(server->loop);
    uint64_t left = sbn_time_left(due_at, sbn_now());
    uv_timer_start(&server->alarm, on_alarm, (left + SBN_MILLISECOND - 1) / SBN_MILLISECOND, 0);
}

sbn_status server_start(struct server *server, struct sbn_error *error)
{
    const struct config *config = &server->config;
    server->network =
        network_open(server->loop, server->host, config->clustered ? &config->cluster : NULL,
                     (struct network_events){server, on_dispatch, on_peer_changed}, error);
    if (!server->network)
        return error->status;
    server->coordinator = (struct coordinator){
        .network = server->network,
        .connect_patience = (config->cluster.transport == TRANSPORT_NCCL ? 120 : 5) * SBN_SECOND};
    uv_timer_init(server->loop, &server->alarm);
    uv_prepare_init(server->loop, &server->thinking);
    server->thinking.data = server;
    uv_prepare_start(&server->thinking, think);
    return SBN_OK;
}

void server_stop(struct server *server)
{
    /* The groups first, so that no rank is taken for dead. */
    groups_clear(server);
    while (server->connections)
        connection_close(server->connections);
    partners_stop(server);
    coordinator_clear(&server->coordinator);
    network_close(server->network);
    uv_close((uv_handle_t *)&server->thinking, NULL);
    uv_close((uv_handle_t *)&server->alarm, NULL);
}
