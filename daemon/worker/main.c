/* syncbnd-worker: the data path of one group. syncbnd starts it, as daemon/common/board.h says. */
#include "daemon/common/log.h"
#include "daemon/worker/loop.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

static struct board *map_board(void)
{
    struct stat file;
    if (fstat(WORKER_BOARD, &file) != 0 || file.st_size != sizeof(struct board))
        return NULL;
    struct board *board =
        mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, WORKER_BOARD, 0);
    return board != MAP_FAILED && board->version == BOARD_VERSION ? board : NULL;
}

int main(void)
{
    /* If the daemon died before this, the link is closed, and the first write fails. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_DUMPABLE, 0);
    prctl(PR_SET_TIMERSLACK, 1000);
    /* A terminal's Ctrl-C is the daemon's to act on, and a closed log is no reason to stop. */
    signal(SIGINT, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);

    struct board *board = map_board();
    if (!board) {
        log_error("only syncbnd of the same release can start this program");
        return EXIT_FAILURE;
    }
    log_from(board->log_level);

    static struct hub hub;
    struct sbn_error failure;
    if (hub_open(&hub, board, &failure))
        hub_fail(&hub, &failure);
    else if (send(WORKER_LINK, "", 1, 0) == 1)
        loop_run(&hub);
    return EXIT_SUCCESS;
}
