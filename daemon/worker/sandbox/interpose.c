#include "daemon/worker/sandbox/interpose.h"

#include <dirent.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>

enum { MOST_LISTENERS = 16, MOST_REFUSALS_AT_ONCE = 16 };

/* UCX accepts on a thread of its own. */
static struct {
    struct address own;
    union socket_address own_socket;
    socklen_t own_size;
    enum sandbox_mode mode;
    bool binds, shows_other_interfaces;
    const struct remote_worker *remotes;
    int remote_count;
    int listeners[MOST_LISTENERS];
    int listener_count;
    bool closed, refusal_is_logged;
} guard;

void interpose_set_up(const struct address *own, bool is_ucx, enum sandbox_mode mode)
{
    guard.own = *own;
    guard.own.port = 0;
    guard.own_size = address_to_socket(&guard.own, &guard.own_socket);
    guard.binds = is_ucx;
    guard.mode = is_ucx ? mode : SANDBOX_OFF;
}

void interpose_show_other_interfaces(void)
{
    guard.shows_other_interfaces = true;
}

void interpose_admit(const struct remote_worker *remotes, int count)
{
    guard.remotes = remotes;
    sbn_store_release(&guard.remote_count, count);
}

void interpose_close(void)
{
    if (guard.mode != SANDBOX_ON)
        return;
    sbn_store_release(&guard.closed, true);
    /* UCX still holds the numbers, so they get a file that is never ready. */
    int inert = eventfd(0, EFD_CLOEXEC);
    for (int i = 0; i < guard.listener_count; i++)
        dup3(inert, guard.listeners[i], O_CLOEXEC);
    close(inert);
}

/* The loopback interface answers to more addresses than it lists. */
static bool is_own(const struct sockaddr *socket)
{
    struct address address = address_from_socket(socket);
    return address_same_ip(&address, &guard.own) ||
           (address_is_loopback(&address) && address_is_loopback(&guard.own) &&
            address_is_v4(&address) == address_is_v4(&guard.own));
}

static bool is_internet(const struct sockaddr *socket)
{
    return socket && (socket->sa_family == AF_INET || socket->sa_family == AF_INET6);
}

/* On any interface, if that is NULL. */
static const struct ifaddrs *find_own(const struct ifaddrs *entry, const char *interface)
{
    while (entry && !(is_internet(entry->ifa_addr) && is_own(entry->ifa_addr) &&
                      (!interface || strcmp(entry->ifa_name, interface) == 0)))
        entry = entry->ifa_next;
    return entry;
}

/* The libraries want the address on a running interface that /sys knows by that name. The kernel
 * routes by the address alone, so where there is no such interface, lo will do. */
static void make_own_usable(struct ifaddrs *entries)
{
    static struct ifaddrs on_lo = {.ifa_name = "lo",
                                   .ifa_flags = IFF_UP | IFF_RUNNING,
                                   .ifa_addr = &guard.own_socket.any,
                                   .ifa_netmask = &guard.own_socket.any};
    for (struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        /* An address may have a label in place of the name, such as eth0:1. */
        *strchrnul(entry->ifa_name, ':') = '\0';
        if (is_internet(entry->ifa_addr) && is_own(entry->ifa_addr)) {
            char path[64];
            snprintf(path, sizeof path, "/sys/class/net/%s", entry->ifa_name);
            if (access(path, F_OK) != 0)
                entry->ifa_name = on_lo.ifa_name;
            entry->ifa_flags |= on_lo.ifa_flags;
        }
        /* A local route gives the node addresses that no interface lists. */
        if (!entry->ifa_next && !find_own(entries, NULL)) {
            entry->ifa_next = &on_lo;
            break;
        }
    }
}

/* The setting that picks devices can name no address, and would shut RDMA devices out too. */
int getifaddrs(struct ifaddrs **ifap)
{
    if (ORIGINAL(getifaddrs)(ifap) != 0)
        return -1;
    make_own_usable(*ifap);
    for (struct ifaddrs *entry = *ifap; entry; entry = entry->ifa_next)
        if (is_internet(entry->ifa_addr) && !is_own(entry->ifa_addr) &&
            (!guard.shows_other_interfaces || find_own(*ifap, entry->ifa_name)))
            entry->ifa_addr->sa_family = AF_UNSPEC;
    return 0;
}

/* From 1.16 UCX lists the interfaces with this, and a container may show none, not even lo. */
int scandir(const char *restrict dir, struct dirent ***restrict namelist,
            int (*selector)(const struct dirent *),
            int (*cmp)(const struct dirent **, const struct dirent **))
{
    if (strcmp(dir, "/sys/class/net") != 0 || access("/sys/class/net/lo", F_OK) == 0)
        return ORIGINAL(scandir)(dir, namelist, selector, cmp);
    struct dirent *lo = malloc(sizeof *lo);
    *namelist = lo ? malloc(sizeof(struct dirent *)) : NULL;
    if (!*namelist) {
        free(lo);
        return -1;
    }
    *lo = (struct dirent){.d_type = DT_LNK, .d_name = "lo"};
    **namelist = lo;
    return 1;
}

bool interpose_find_address(const char *interface, int family, struct sockaddr *address)
{
    struct ifaddrs *entries;
    if (family != guard.own_socket.any.sa_family || getifaddrs(&entries) != 0)
        return false;
    bool found = find_own(entries, interface) != NULL;
    freeifaddrs(entries);
    if (found && address)
        memcpy(address, &guard.own_socket, guard.own_size);
    return found;
}

static bool is_foreign(void)
{
    int probe = socket(guard.own_socket.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return false;
    bool foreign =
        bind(probe, &guard.own_socket.any, guard.own_size) != 0 && errno == EADDRNOTAVAIL;
    close(probe);
    return foreign;
}

sbn_status interpose_find_interface(char *name, size_t size, struct sbn_error *error)
{
    if (is_foreign())
        return sbn_fail(error, SBN_ERR_NETWORK,
                        "the group knows this node as %s, which is not one of its addresses; use a "
                        "network without NAT between the nodes",
                        ADDRESS_TEXT(&guard.own));
    struct ifaddrs *entries;
    if (getifaddrs(&entries) != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot list the network interfaces: %m");
    const struct ifaddrs *own = find_own(entries, NULL);
    snprintf(name, size, "%s", own ? own->ifa_name : "");
    freeifaddrs(entries);
    return SBN_OK;
}

int listen(int fd, int n)
{
    union socket_address bound = {0};
    socklen_t size = sizeof bound;
    bool is_guarded = guard.mode != SANDBOX_OFF && getsockname(fd, &bound.any, &size) == 0 &&
                      is_own(&bound.any) && guard.listener_count < MOST_LISTENERS;
    if (is_guarded) {
        guard.listeners[guard.listener_count++] = fd;
    } else if (guard.mode == SANDBOX_LOG) {
        log_warning("the sandbox would deny listening on an address other than %s",
                    ADDRESS_TEXT(&guard.own));
    } else if (guard.mode == SANDBOX_ON) {
        errno = EACCES;
        return -1;
    }
    return (int)syscall(SYS_listen, fd, n);
}

/* Neighbours know this node by one address, whichever the route would choose. */
int connect(int fd, __CONST_SOCKADDR_ARG addr, socklen_t len)
{
    if (guard.binds && addr.__sockaddr__->sa_family == guard.own_socket.any.sa_family)
        (void)!bind(fd, &guard.own_socket.any, guard.own_size);
    return (int)syscall(SYS_connect, fd, addr.__sockaddr__, len);
}

static bool is_admitted(const struct sockaddr *socket)
{
    struct address address = address_from_socket(socket);
    for (int i = 0, count = sbn_load_seq_cst(&guard.remote_count); i < count; i++)
        if (address_same_ip(&address, &guard.remotes[i].ip))
            return true;
    if (!__atomic_exchange_n(&guard.refusal_is_logged, true, __ATOMIC_RELAXED))
        log_warning("%s %s, which is not a neighbour in this worker's group",
                    guard.mode == SANDBOX_ON ? "turned away" : "the sandbox would deny",
                    ADDRESS_TEXT(&address));
    return guard.mode != SANDBOX_ON;
}

int accept4(int fd, __SOCKADDR_ARG addr, socklen_t *restrict addr_len, int flags)
{
    if (guard.mode == SANDBOX_OFF)
        return (int)syscall(SYS_accept4, fd, addr.__sockaddr__, addr_len, flags);
    /* The caller holds a lock, so a flood must not keep it here. */
    for (int i = 0; i < MOST_REFUSALS_AT_ONCE; i++) {
        union socket_address peer = {0};
        socklen_t size = sizeof peer;
        int accepted = (int)syscall(SYS_accept4, fd, &peer, &size, flags);
        if (accepted < 0)
            break;
        if (!sbn_load_seq_cst(&guard.closed) && is_admitted(&peer.any)) {
            if (addr.__sockaddr__) {
                memcpy(addr.__sockaddr__, &peer, size < *addr_len ? size : *addr_len);
                *addr_len = size;
            }
            return accepted;
        }
        close(accepted);
    }
    /* On any other error UCX closes the listener, whose number interpose_close would then clobber.
     */
    errno = EAGAIN;
    return -1;
}

int accept(int fd, __SOCKADDR_ARG addr, socklen_t *restrict addr_len)
{
    return accept4(fd, addr, addr_len, 0);
}
