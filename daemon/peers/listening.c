/* The port that other daemons dial. Anyone may reach it, so a stranger costs little, and briefly.
 */
#include "daemon/common/log.h"
#include "daemon/peers/roll.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>
#include <utlist.h>

enum { MOST_STRANGERS = 4096, ACCEPTS_AT_ONCE = 64 };

void listening_complain(struct network *network, const char *why)
{
    if (log_allows(&network->complaints))
        log_warning("turned away a peer: %s", why);
}

/* Most descriptors must stay for this node's ranks. */
static int most_strangers(void)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    return (int)MIN(files.rlim_cur / 4, MOST_STRANGERS);
}

static void take_on(struct network *network, int socket)
{
    /* The oldest goes, since a real daemon proves itself in one round trip. */
    if (network->strangers && network->stranger_count >= most_strangers()) {
        struct sbn_error why;
        sbn_error_set(&why, SBN_ERR_LIMIT, "too many connections have not proven the key");
        link_close(network->strangers->link);
        network->links.events->lost(network->strangers, LINK_UNREACHED, &why);
    }
    struct entry *entry = calloc(1, sizeof *entry);
    if (!entry) {
        close(socket);
        return;
    }
    entry->network = network;
    entry->link = link_accept(&network->links, socket, entry);
    if (!entry->link) {
        free(entry);
        return;
    }
    DL_APPEND(network->strangers, entry);
    network->stranger_count++;
}

/* A connection that stayed in the queue would wake the loop without end. */
static void turn_away(struct network *network)
{
    close(network->spare);
    int socket = accept4(network->socket, NULL, NULL, SOCK_CLOEXEC);
    if (socket >= 0) {
        listening_complain(network, "the daemon has too many open files (ulimit -n)");
        close(socket);
    }
    network->spare = open("/", O_PATH | O_CLOEXEC);
}

static void on_connection(uv_poll_t *watch, int status, int events)
{
    struct network *network = watch->data;
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        int socket = accept4(network->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (socket < 0 && (errno == EMFILE || errno == ENFILE))
            turn_away(network);
        if (socket < 0)
            return;
        take_on(network, socket);
    }
}

sbn_status listening_begin(struct network *network, struct sbn_error *error)
{
    int listener = address_listen(&network->cluster->listen, error);
    if (listener < 0)
        return error->status;
    int result = uv_poll_init(network->links.loop, &network->listening, listener);
    if (result != 0) {
        close(listener);
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot watch the port: %s", uv_strerror(result));
    }
    network->socket = listener;
    network->spare = open("/", O_PATH | O_CLOEXEC);
    network->listening.data = network;
    uv_poll_start(&network->listening, UV_READABLE, on_connection);
    return SBN_OK;
}
