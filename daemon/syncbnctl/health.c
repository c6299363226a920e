/* `syncbnctl health`: a real exchange, through the daemon and a worker of its own. */
#include "daemon/syncbnctl/commands.h"
#include "proto/clock.h"
#include "proto/endpoint.h"
#include "proto/text.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <syncbn/syncbn.h>
#include <sys/time.h>
#include <unistd.h>

static char overdue[SBN_TEXT_MAX];

static void on_alarm(int number)
{
    ssize_t ignored = write(STDOUT_FILENO, overdue, strlen(overdue));
    (void)ignored;
    _exit(EXIT_DOWN);
}

/* One limit for the whole probe, where the library has one for each step. 0 lifts it. */
static void set_alarm(double seconds)
{
    struct timespec span = sbn_timespec((uint64_t)(seconds * (double)SBN_SECOND));
    struct itimerval timer = {.it_value = {span.tv_sec, span.tv_nsec / 1000}};
    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &timer, NULL);
}

/* Returns NULL, or what went wrong. */
static const char *probe(const syncbn_options *options)
{
    /* The values 1 and 5. */
    const double sum = 6, sumsq = 26;
    double mean = 0, invstd = 0;
    syncbn_moments local = {.channels = 1, .count = 2, .sum = &sum, .sumsq = &sumsq};
    syncbn_stats global = {.mean = &mean, .invstd = &invstd};
    char id[SYNCBN_ID_MAX];
    syncbn_group *group = NULL;
    bool failed = syncbn_new_id_at(id, NULL) || syncbn_join(&group, id, 0, 1, options) ||
                  syncbn_reduce(group, "health", &local, 0, &global);
    syncbn_leave(group);
    if (failed)
        return syncbn_last_error();
    return global.count == 2 && mean == 3 && invstd == 0.5 ? NULL
                                                           : "the exchange gave a wrong result";
}

int command_health(const struct settings *settings)
{
    const char *socket = sbn_socket_path(settings->socket);
    snprintf(overdue, sizeof overdue,
             "down: the daemon at %s did not complete an exchange within %g s\n",
             SBN_PRINTABLE(socket), settings->timeout);
    set_alarm(settings->timeout);
    uint64_t started = sbn_now();
    const char *fault = probe(&(syncbn_options){.socket = socket, .timeout = settings->timeout});
    set_alarm(0);
    if (fault) {
        printf("down: %s\n", fault);
        return EXIT_DOWN;
    }
    printf("ok: joined, exchanged and left through %s in %.1f ms\n", SBN_PRINTABLE(socket),
           sbn_seconds(sbn_now() - started) * 1000);
    return EXIT_SUCCESS;
}
