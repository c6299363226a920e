/* The worker's end of its socket to the daemon. If the daemon has gone, these end the process. */
#pragma once

#include "daemon/common/board.h"

/* Tells the daemon to look at the board. */
void link_nudge(void);

/* Shows the daemon that this process is not stuck. */
void link_echo(struct board *board);

/* Sleeps until the daemon nudges, either descriptor is readable, or `longest` nanoseconds pass.
 * Either may be negative. Returns whether the first was readable. */
bool link_sleep(int first, int second, uint64_t longest);

void link_reach(struct board *board, enum phase phase);
void link_await_order(struct board *board, enum phase phase);

/* Tells the daemon, and waits to be killed. Its neighbours may still need what it has sent. */
_Noreturn void link_give_up(struct board *board, const struct sbn_error *trouble);
