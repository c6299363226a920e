/* syncbnd-worker: the data path of one group on one node, for one epoch. syncbnd starts it, as
 * daemon/common/board.h says, and kills it. */
#include "daemon/common/log.h"
#include "daemon/worker/affinity.h"
#include "daemon/worker/confine_calls.h"
#include "daemon/worker/confine_files.h"
#include "daemon/worker/link.h"
#include "daemon/worker/loop.h"
#include "proto/clock.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

static struct board *map_board(void)
{
    struct stat file;
    if (fstat(WORKER_BOARD, &file) != 0 || file.st_size != sizeof(struct board))
        return NULL;
    struct board *board =
        mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, WORKER_BOARD, 0);
    return board != MAP_FAILED && board->version == BOARD_VERSION ? board : NULL;
}

static sbn_status connect_transport(struct board *board, const struct transport *transport,
                                    struct sbn_error *error)
{
    for (;;) {
        bool connected;
        if (transport->connect(&connected, error))
            return error->status;
        if (connected)
            return SBN_OK;
        link_echo(board);
        int network = transport->prepare_to_sleep();
        if (network != TRANSPORT_HAS_WORK)
            link_sleep(network, -1, SBN_MILLISECOND);
    }
}

static sbn_status serve(struct board *board, struct sbn_error *error)
{
    static struct hub hub;
    const struct assignment *assignment = &board->assignment;
    const struct transport *transport = NULL;
    if (assignment->nodes > 1)
        transport = assignment->transport == TRANSPORT_NCCL ? &nccl_transport : &ucx_transport;

    int segments[SBN_MAX_NODE_RANKS];
    for (int rank = 0; rank < SBN_MAX_NODE_RANKS; rank++)
        segments[rank] = WORKER_FIRST_SEGMENT + rank;
    bool files_confined = false;
    if (affinity_set_up(assignment, error) || hub_open(&hub, board, segments, error) ||
        confine_files(assignment, &files_confined, error) ||
        (transport && transport->load(assignment, error)) || confine_calls(assignment, error) ||
        (transport && transport->write_card(&board->worker.card, error)))
        return error->status;
    link_reach(board, PHASE_OPEN);

    link_await_order(board, PHASE_ADMITTING);
    hub_resume(&hub, board->orders.resume_at, board->orders.replays);
    if (transport)
        transport->admit(board->orders.contacts, (int)board->orders.contact_count, hub.sequence);
    link_reach(board, PHASE_ADMITTING);

    link_await_order(board, PHASE_CONNECTED);
    if (transport &&
        (connect_transport(board, transport, error) || (!files_confined && confine_opening(error))))
        return error->status;
    link_reach(board, PHASE_CONNECTED);
    return loop_run(&hub, transport, error);
}

int main(void)
{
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
    prctl(PR_SET_NAME, "syncbnd-worker");
    close(WORKER_PROGRAM);
    /* Whoever started the daemon may have left it files of their own. */
    closefrom(WORKER_FIRST_SEGMENT + (int)board->assignment.ranks);
    log_begin(board->log_level);
    /* The daemon may have died before the first line, and its successor may have a worker. */
    link_nudge();

    struct sbn_error trouble;
    serve(board, &trouble);
    link_give_up(board, &trouble);
}
