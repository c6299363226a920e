#include "daemon/worker/link.h"

#include "proto/atomic.h"
#include "proto/clock.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

/* Exits run no destructors, since those of a transport may hang. */

void link_nudge(void)
{
    /* If the socket is full, a nudge is waiting already. */
    if (send(WORKER_LINK, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN)
        _exit(EXIT_FAILURE);
}

void link_echo(struct board *board)
{
    sbn_store(&board->worker.echo, sbn_load(&board->orders.ping));
}

bool link_sleep(int first, int second, uint64_t longest)
{
    struct pollfd sources[] = {{.fd = WORKER_LINK, .events = POLLIN},
                               {.fd = first, .events = POLLIN},
                               {.fd = second, .events = POLLIN}};
    struct timespec span = sbn_timespec(MIN(longest, SBN_LONGEST_TIMEOUT));
    if (ppoll(sources, 3, &span, NULL) <= 0)
        return false;
    char nudges[1024];
    if (sources[0].revents && recv(WORKER_LINK, nudges, sizeof nudges, MSG_DONTWAIT) <= 0)
        _exit(EXIT_FAILURE);
    return sources[1].revents != 0;
}

void link_reach(struct board *board, enum phase phase)
{
    sbn_store(&board->worker.phase, phase);
    link_nudge();
}

void link_await_order(struct board *board, enum phase phase)
{
    for (link_echo(board); sbn_load(&board->orders.phase) < phase; link_echo(board))
        link_sleep(-1, -1, SBN_NEVER);
}

_Noreturn void link_give_up(struct board *board, const struct sbn_error *trouble)
{
    board->worker.trouble = *trouble;
    sbn_store(&board->worker.troubled, true);
    link_nudge();
    for (;;) {
        link_echo(board);
        link_sleep(-1, -1, SBN_NEVER);
    }
}
