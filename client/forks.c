#include "client/forks.h"

#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static syncbn_group *groups;

static void close_once(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

static void close_descriptors(syncbn_group *group)
{
    sbn_endpoint_close(&group->daemon);
    close_once(&group->segment_file);
    close_once(&group->doorbell);
}

static void acquire(void)
{
    pthread_mutex_lock(&lock);
}

static void release(void)
{
    pthread_mutex_unlock(&lock);
}

static void disown_groups(void)
{
    for (syncbn_group *group = groups; group; group = group->next) {
        group->inherited = true;
        close_descriptors(group);
    }
    release();
}

static void install_handlers(void)
{
    pthread_atfork(acquire, release, disown_groups);
}

void sbn_guard_group(syncbn_group *group)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    acquire();
    group->next = groups;
    groups = group;
    release();
}

void sbn_unguard_group(syncbn_group *group)
{
    acquire();
    syncbn_group **link = &groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    close_descriptors(group);
    release();
}
