#include "daemon/worker/gate.h"

#include "daemon/common/log.h"
#include "proto/atomic.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_LISTENERS = 16, MOST_STRANGERS_AT_ONCE = 16 };

/* UCX accepts on a thread of its own. */
static struct {
    struct address own;
    bool guarded;
    const struct contact *contacts;
    int contact_count;
    int listeners[MOST_LISTENERS];
    int listener_count;
    bool closed, stranger_logged;
} gate;

void gate_set_up(const struct address *own, bool guarded)
{
    gate.own = *own;
    gate.own.port = 0;
    gate.guarded = guarded;
}

void gate_admit(const struct contact *contacts, int count)
{
    gate.contacts = contacts;
    sbn_store(&gate.contact_count, count);
}

void gate_close(void)
{
    sbn_store(&gate.closed, true);
    /* UCX still holds the numbers, so they get a file that is never ready. */
    int inert = eventfd(0, EFD_CLOEXEC);
    for (int i = 0; i < gate.listener_count; i++)
        dup3(inert, gate.listeners[i], O_CLOEXEC);
    close(inert);
}

/* The loopback interface answers to more addresses than it lists. */
static bool is_own(const struct sockaddr *socket)
{
    struct address address = address_from_socket(socket);
    return address_same_ip(&address, &gate.own) ||
           (address_is_loopback(&address) && address_is_loopback(&gate.own) &&
            address_is_v4(&address) == address_is_v4(&gate.own));
}

static bool is_internet(const struct sockaddr *socket)
{
    return socket && (socket->sa_family == AF_INET || socket->sa_family == AF_INET6);
}

/* The setting that picks devices can name no address, and would shut RDMA devices out too. */
int getifaddrs(struct ifaddrs **ifap)
{
    int (*next)(struct ifaddrs **);
    *(void **)&next = dlsym(RTLD_NEXT, "getifaddrs");
    if (next(ifap) != 0)
        return -1;
    for (struct ifaddrs *entry = *ifap; entry; entry = entry->ifa_next)
        if (is_internet(entry->ifa_addr) && !is_own(entry->ifa_addr))
            entry->ifa_addr->sa_family = AF_UNSPEC;
    return 0;
}

sbn_status gate_find_interface(char *name, size_t size, struct sbn_error *error)
{
    struct ifaddrs *entries, *entry;
    if (getifaddrs(&entries) != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot list the network interfaces: %m");
    for (entry = entries; entry && !is_internet(entry->ifa_addr);)
        entry = entry->ifa_next;
    sbn_status status = SBN_OK;
    if (entry && (entry->ifa_flags & IFF_RUNNING))
        snprintf(name, size, "%s", entry->ifa_name);
    else
        status = sbn_fail(error, SBN_ERR_NETWORK, "no running interface has the address %s",
                          ADDRESS_TEXT(&gate.own));
    freeifaddrs(entries);
    return status;
}

int listen(int fd, int n)
{
    union socket_address bound = {0};
    socklen_t size = sizeof bound;
    if (gate.guarded) {
        if (getsockname(fd, &bound.any, &size) != 0 || !is_own(&bound.any) ||
            gate.listener_count == MOST_LISTENERS) {
            errno = EACCES;
            return -1;
        }
        gate.listeners[gate.listener_count++] = fd;
    }
    return (int)syscall(SYS_listen, fd, n);
}

/* Neighbours know this node by one address, whichever the route would choose. */
int connect(int fd, __CONST_SOCKADDR_ARG addr, socklen_t len)
{
    union socket_address source;
    socklen_t size = address_to_socket(&gate.own, &source);
    if (gate.guarded && addr.__sockaddr__->sa_family == source.any.sa_family)
        (void)!bind(fd, &source.any, size);
    return (int)syscall(SYS_connect, fd, addr.__sockaddr__, len);
}

static bool is_admitted(const struct sockaddr *socket)
{
    struct address address = address_from_socket(socket);
    for (int i = 0, count = sbn_load(&gate.contact_count); i < count; i++)
        if (address_same_ip(&address, &gate.contacts[i].address))
            return true;
    if (!__atomic_exchange_n(&gate.stranger_logged, true, __ATOMIC_RELAXED))
        log_warning("turned away %s, which is not a neighbour in this worker's group",
                    ADDRESS_TEXT(&address));
    return false;
}

int accept4(int fd, __SOCKADDR_ARG addr, socklen_t *restrict addr_len, int flags)
{
    if (!gate.guarded)
        return (int)syscall(SYS_accept4, fd, addr.__sockaddr__, addr_len, flags);
    /* The caller holds a lock, so a flood must not keep it here. */
    for (int i = 0; i < MOST_STRANGERS_AT_ONCE; i++) {
        union socket_address peer = {0};
        socklen_t size = sizeof peer;
        int accepted = (int)syscall(SYS_accept4, fd, &peer, &size, flags);
        if (accepted < 0)
            break;
        if (!sbn_load(&gate.closed) && is_admitted(&peer.any)) {
            if (addr.__sockaddr__) {
                memcpy(addr.__sockaddr__, &peer, size < *addr_len ? size : *addr_len);
                *addr_len = size;
            }
            return accepted;
        }
        close(accepted);
    }
    /* On any other error UCX closes the listener, whose number gate_close would then clobber. */
    errno = EAGAIN;
    return -1;
}

int accept(int fd, __SOCKADDR_ARG addr, socklen_t *restrict addr_len)
{
    return accept4(fd, addr, addr_len, 0);
}
