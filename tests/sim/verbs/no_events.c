/* Preloaded over UCX, this makes every interface report what EFA's do: that it has no events. UCX
 * then arms it with success, and never wakes the worker. It says so on standard error. */
#include <dlfcn.h>
#include <stdio.h>
#include <uct/api/uct.h>

ucs_status_t uct_iface_query(uct_iface_h iface, uct_iface_attr_t *iface_attr)
{
    ucs_status_t (*query)(uct_iface_h, uct_iface_attr_t *);
    *(void **)&query = dlsym(RTLD_NEXT, "uct_iface_query");
    ucs_status_t status = query(iface, iface_attr);
    iface_attr->cap.event_flags = 0;
    fputs("an interface has no events\n", stderr);
    return status;
}
