/* Keeps a link to a daemon for as long as someone holds it. The name is looked up for each try,
 * since the other daemon may not exist yet, or come back elsewhere. */
#include "daemon/peers/roll.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <utlist.h>

enum { FIRST_PAUSE_MILLISECONDS = 20, LONGEST_PAUSE_MILLISECONDS = 320 };

/* So that the last dispatches get out, and the next group finds the link there. */
enum { LINGER_MILLISECONDS = 3000 };

struct dialling {
    struct entry entry;
    char address[SBN_ADDRESS_MAX];
    struct sbn_host_port target;
    int holders;
    unsigned tries;
    uint64_t pause;
    uv_timer_t next_try, lingering;
    uv_getaddrinfo_t lookup;
    int pending; /* the timers until they have closed, and a lookup */
    bool looking_up, forgotten;
};

static void drop_pending(struct dialling *dialling)
{
    if (--dialling->pending == 0)
        free(dialling);
}

static void on_closed(uv_handle_t *handle)
{
    drop_pending(handle->data);
}

void dialling_forget(struct entry *entry)
{
    struct dialling *dialling = entry->dialling;
    DL_DELETE(entry->network->dialled, entry);
    dialling->forgotten = true;
    if (entry->link)
        link_close(entry->link);
    if (dialling->looking_up)
        uv_cancel((uv_req_t *)&dialling->lookup);
    uv_close((uv_handle_t *)&dialling->next_try, on_closed);
    uv_close((uv_handle_t *)&dialling->lingering, on_closed);
}

static void fail_try(struct dialling *dialling, const char *cause)
{
    struct entry *entry = &dialling->entry;
    const struct link_settings *links = &entry->network->links;
    struct sbn_error why;
    sbn_error_set(&why, SBN_ERR_NETWORK, "%s cannot reach the daemon at %s (%s)",
                  links->greeting.host, dialling->address, cause);
    links->events->lost(entry, LINK_UNREACHED, &why);
}

/* Takes the usable answers in turn. */
static void connect_to_one(struct dialling *dialling, const struct addrinfo *answers)
{
    struct network *network = dialling->entry.network;
    const struct address *own = &network->cluster->listen;
    struct address usable[16];
    unsigned count = 0;
    for (; answers && count < sizeof usable / sizeof *usable; answers = answers->ai_next) {
        usable[count] = address_from_socket(answers->ai_addr);
        usable[count].port = dialling->target.port;
        bool listens_on_both = address_is_wildcard(own) && !address_is_v4(own);
        count += listens_on_both || address_is_v4(&usable[count]) == address_is_v4(own);
    }
    if (count == 0) {
        fail_try(dialling, address_is_v4(own) ? "it has no IPv4 address, and this node uses IPv4"
                                              : "it has no IPv6 address, and this node uses IPv6");
        return;
    }
    dialling->entry.link = link_dial(&network->links, own, &usable[dialling->tries % count],
                                     dialling->address, &dialling->entry);
    if (!dialling->entry.link)
        fail_try(dialling, "out of memory");
}

static void on_looked_up(uv_getaddrinfo_t *lookup, int status, struct addrinfo *answers)
{
    struct dialling *dialling = lookup->data;
    dialling->looking_up = false;
    if (!dialling->forgotten && status == 0)
        connect_to_one(dialling, answers);
    else if (!dialling->forgotten)
        fail_try(dialling, status == UV_EAI_NONAME ? "its name is unknown" : uv_strerror(status));
    uv_freeaddrinfo(answers);
    drop_pending(dialling);
}

static void on_next_try(uv_timer_t *timer)
{
    struct dialling *dialling = timer->data;
    const char *host = dialling->target.host;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST}, *answers;
    /* A number need not queue behind slow names. */
    if (getaddrinfo(host, NULL, &hints, &answers) == 0) {
        connect_to_one(dialling, answers);
        freeaddrinfo(answers);
        return;
    }
    hints.ai_flags = 0;
    int result = uv_getaddrinfo(timer->loop, &dialling->lookup, on_looked_up, host, NULL, &hints);
    dialling->looking_up = result == 0;
    dialling->pending += dialling->looking_up;
    if (result != 0)
        fail_try(dialling, uv_strerror(result));
}

void dialling_try_again(struct entry *entry, bool was_up)
{
    struct dialling *dialling = entry->dialling;
    if (dialling->holders == 0) {
        dialling_forget(entry);
        return;
    }
    dialling->tries += !was_up;
    dialling->pause = was_up || !dialling->pause
                          ? FIRST_PAUSE_MILLISECONDS
                          : MIN(2 * dialling->pause, LONGEST_PAUSE_MILLISECONDS);
    uv_timer_start(&dialling->next_try, on_next_try, dialling->pause, 0);
}

static struct entry *create(struct network *network, const char *address)
{
    struct dialling *dialling = calloc(1, sizeof *dialling);
    if (!dialling)
        return NULL;
    struct entry *entry = &dialling->entry;
    *entry = (struct entry){.peer.dialled = true, .network = network, .dialling = dialling};
    snprintf(dialling->address, sizeof dialling->address, "%s", address);
    sbn_address_parse(address, &dialling->target);
    uv_timer_init(network->links.loop, &dialling->next_try);
    uv_timer_init(network->links.loop, &dialling->lingering);
    dialling->next_try.data = dialling->lingering.data = dialling->lookup.data = dialling;
    dialling->pending = 2;
    uv_timer_start(&dialling->next_try, on_next_try, 0, 0);
    DL_APPEND(network->dialled, entry);
    return entry;
}

struct entry *dialling_hold(struct network *network, const char *address)
{
    struct entry *entry;
    DL_FOREACH (network->dialled, entry)
        if (strcmp(entry->dialling->address, address) == 0)
            break;
    entry = entry ? entry : create(network, address);
    if (entry) {
        entry->dialling->holders++;
        uv_timer_stop(&entry->dialling->lingering);
    }
    return entry;
}

static void on_lingered(uv_timer_t *timer)
{
    struct dialling *dialling = timer->data;
    dialling_forget(&dialling->entry);
}

void dialling_release(struct entry *entry)
{
    struct dialling *dialling = entry->dialling;
    if (--dialling->holders > 0)
        return;
    if (entry->peer.up)
        uv_timer_start(&dialling->lingering, on_lingered, LINGER_MILLISECONDS, 0);
    else
        dialling_forget(entry);
}
