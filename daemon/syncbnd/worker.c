#include "daemon/syncbnd/worker.h"

#include "proto/atomic.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

struct worker {
    struct group *group; /* NULL once released */
    struct worker_events events;
    struct board *board;
    int link, doorbell;
    uv_process_t process;
    uv_poll_t link_watch;
    int owners; /* the two handles, until each has closed */
    bool running;
};

static void free_worker(struct worker *worker)
{
    if (worker->board)
        munmap(worker->board, sizeof *worker->board);
    if (worker->link >= 0)
        close(worker->link);
    if (worker->doorbell >= 0)
        close(worker->doorbell);
    free(worker);
}

static void on_closed(uv_handle_t *handle)
{
    struct worker *worker = handle->data;
    if (--worker->owners == 0)
        free_worker(worker);
}

sbn_status worker_verdict(const struct worker *worker, struct sbn_error *failure)
{
    return sbn_load(&worker->board->failed) ? sbn_error_import(failure, &worker->board->failure)
                                            : SBN_OK;
}

static void on_exit_of_worker(uv_process_t *process, int64_t code, int signal)
{
    struct worker *worker = process->data;
    worker->running = false;
    uv_close((uv_handle_t *)process, on_closed);
    if (!worker->group)
        return;
    struct sbn_error why;
    if (!worker_verdict(worker, &why)) {
        sbn_error_set(&why, SBN_ERR_DAEMON, "the group's worker (pid %d on %s) ", process->pid,
                      worker->group->server->host);
        if (signal)
            sbn_error_append(&why, "was killed by signal %d (%s)", signal, strsignal(signal));
        else
            sbn_error_append(&why, "exited with status %d; see the daemon's log", (int)code);
    }
    worker->events.ended(worker->group, &why);
}

static void on_link_readable(uv_poll_t *watch, int status, int events)
{
    struct worker *worker = watch->data;
    char ready;
    uv_poll_stop(watch);
    if (recv(worker->link, &ready, 1, MSG_DONTWAIT) == 1)
        worker->events.ready(worker->group, worker->doorbell);
    close(worker->doorbell);
    worker->doorbell = -1;
}

/* Returns the board's descriptor, or -1. */
static int create_board(struct worker *worker, const struct group *group)
{
    int file = memfd_create("syncbn-board", MFD_CLOEXEC);
    if (file < 0)
        return -1;
    struct board *board = MAP_FAILED;
    if (ftruncate(file, sizeof *board) == 0)
        board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (board == MAP_FAILED) {
        close(file);
        return -1;
    }
    board->version = BOARD_VERSION;
    board->log_level = group->server->log_level;
    board->size = group->size;
    memcpy(board->name, group->name, sizeof board->name);
    memcpy(board->host, group->server->host, sizeof board->host);
    for (int rank = 0; rank < group->size; rank++)
        board->ranks[rank].pid = group->members[rank].pid;
    worker->board = board;
    return file;
}

static uv_stdio_container_t inherit(int descriptor)
{
    return (uv_stdio_container_t){.flags = UV_INHERIT_FD, .data.fd = descriptor};
}

static int spawn(struct worker *worker, struct group *group, int far_link, int board_file)
{
    uv_stdio_container_t descriptors[WORKER_FIRST_SEGMENT + SBN_MAX_NODE_RANKS] = {
        [STDERR_FILENO] = inherit(STDERR_FILENO),
        [WORKER_LINK] = inherit(far_link),
        [WORKER_DOORBELL] = inherit(worker->doorbell),
        [WORKER_BOARD] = inherit(board_file),
    };
    for (int rank = 0; rank < group->size; rank++)
        descriptors[WORKER_FIRST_SEGMENT + rank] =
            inherit(group->members[rank].connection->segment);
    /* The name is only for ps. */
    char *arguments[] = {"syncbnd-worker", group->name, NULL};
    uv_process_options_t options = {.exit_cb = on_exit_of_worker,
                                    .file = group->server->worker_path,
                                    .args = arguments,
                                    .stdio_count = WORKER_FIRST_SEGMENT + group->size,
                                    .stdio = descriptors};
    return uv_spawn(group->server->loop, &worker->process, &options);
}

struct worker *worker_start(struct group *group, struct worker_events events,
                            struct sbn_error *error)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker) {
        sbn_error_set(error, SBN_ERR_SYSTEM, "the daemon is out of memory for a worker");
        return NULL;
    }
    worker->events = events;
    worker->process.data = worker->link_watch.data = worker;
    worker->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int board_file = create_board(worker, group);
    int link[2] = {-1, -1};
    int result;
    if (worker->doorbell < 0 || board_file < 0 ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link) != 0)
        result = uv_translate_sys_error(errno);
    else
        result = uv_poll_init(group->server->loop, &worker->link_watch, link[0]);
    worker->link = link[0];
    if (result == 0) {
        /* A spawn that fails leaves a handle to close, too. */
        worker->owners = 2;
        result = spawn(worker, group, link[1], board_file);
    }
    if (link[1] >= 0)
        close(link[1]);
    if (board_file >= 0)
        close(board_file);

    if (result == 0) {
        worker->group = group;
        worker->running = true;
        uv_poll_start(&worker->link_watch, UV_READABLE, on_link_readable);
        return worker;
    }
    sbn_error_set(error, SBN_ERR_DAEMON, "the daemon cannot start %s: %s",
                  group->server->worker_path, uv_strerror(result));
    if (worker->owners) {
        uv_close((uv_handle_t *)&worker->process, on_closed);
        worker_release(worker);
    } else {
        free_worker(worker);
    }
    return NULL;
}

const struct board *worker_board(const struct worker *worker)
{
    return worker->board;
}

int worker_pid(const struct worker *worker)
{
    return worker->running ? worker->process.pid : 0;
}

void worker_tell_departure(struct worker *worker, int rank, enum departure departure)
{
    sbn_store(&worker->board->ranks[rank].departure, departure);
    /* If the socket is full, a nudge is waiting already. */
    send(worker->link, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void worker_release(struct worker *worker)
{
    worker->group = NULL;
    /* It holds nothing worth saving, and this also ends one that is stopped. */
    if (worker->running)
        uv_process_kill(&worker->process, SIGKILL);
    uv_close((uv_handle_t *)&worker->link_watch, on_closed);
}
