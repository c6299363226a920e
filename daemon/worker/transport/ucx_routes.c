/* Leaves it to the kernel whether TCP reaches a neighbour, as it is for the daemons.
 *
 * From 1.20, UCX refuses a peer unless the interface with the node's address has the best route to
 * it, by a reading of the tables that ignores rules and multipath routes. From 1.21 it also ignores
 * addresses in 169.254.0.0/16. Neither has a setting, so the worker defines the functions of libucs
 * that decide. RoCE picks its rail with the same ones, and still gets UCX's answers.
 *
 * Their declarations differ between releases, and a release never calls one that it lacks. */
#include "daemon/worker/sandbox/sandbox.h"

#include <ucs/type/status.h>

int ucs_netlink_is_best_route(int interface, const struct sockaddr *peer);
int ucs_netlink_route_exists(int interface, const struct sockaddr *peer, uintptr_t option);
int ucs_netif_is_active(const char *interface, sa_family_t family);
ucs_status_t ucs_netif_get_addr(const char *interface, sa_family_t family, struct sockaddr *address,
                                struct sockaddr *netmask);

/* TCP is part of libuct, and each fabric is a module. The arguments would not tell them apart,
 * since a RoCE port can have the node's own interface and address. */
static bool is_tcp(const void *caller)
{
    Dl_info own, libuct;
    return dladdr(caller, &own) && dladdr(dlsym(RTLD_NEXT, "uct_iface_open"), &libuct) &&
           own.dli_fbase == libuct.dli_fbase;
}

int ucs_netlink_is_best_route(int interface, const struct sockaddr *peer)
{
    return is_tcp(__builtin_return_address(0)) ||
           ORIGINAL(ucs_netlink_is_best_route)(interface, peer);
}

/* 1.20.0 asks this instead. The option is an int there, and a pointer later. */
int ucs_netlink_route_exists(int interface, const struct sockaddr *peer, uintptr_t option)
{
    return is_tcp(__builtin_return_address(0)) ||
           ORIGINAL(ucs_netlink_route_exists)(interface, peer, option);
}

int ucs_netif_is_active(const char *interface, sa_family_t family)
{
    return ORIGINAL(ucs_netif_is_active)(interface, family) ||
           interpose_find_address(interface, family, NULL);
}

/* RoCE names no family, and TCP makes no use of the netmask. */
ucs_status_t ucs_netif_get_addr(const char *interface, sa_family_t family, struct sockaddr *address,
                                struct sockaddr *netmask)
{
    ucs_status_t status = ORIGINAL(ucs_netif_get_addr)(interface, family, address, netmask);
    return status != UCS_OK && interpose_find_address(interface, family, address) ? UCS_OK : status;
}
