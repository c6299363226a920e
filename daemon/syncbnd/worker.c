#include "daemon/syncbnd/worker.h"

#include "daemon/syncbnd/worker_environment.h"

#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

struct worker {
    uint64_t *due_at; /* NULL once released */
    struct board *board;
    int link;
    uv_process_t process;
    uv_poll_t link_watch;
    int owners; /* the two handles, until each has closed */
    char fate[96];
};

sbn_status workers_prepare(struct server *server, struct sbn_error *error)
{
    char self[sizeof server->folder], path[PATH_MAX];
    size_t size = sizeof self;
    int result = uv_exepath(self, &size);
    if (result != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot find this program's path: %s",
                        uv_strerror(result));
    snprintf(server->folder, sizeof server->folder, "%s", dirname(self));
    snprintf(path, sizeof path, "%s/../libexec/syncbn/syncbnd-worker", server->folder);
    server->worker_program = access(path, X_OK) == 0 ? open(path, O_PATH | O_CLOEXEC) : -1;
    if (server->worker_program < 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot run %s (%m); install it with syncbnd", path);
    server->worker_environment = worker_environment_create();
    if (!server->worker_environment)
        return sbn_fail(error, SBN_ERR_SYSTEM, "out of memory");
    return SBN_OK;
}

static void free_worker(struct worker *worker)
{
    if (worker->board)
        munmap(worker->board, sizeof *worker->board);
    if (worker->link >= 0)
        close(worker->link);
    free(worker);
}

static void on_closed(uv_handle_t *handle)
{
    struct worker *worker = handle->data;
    if (--worker->owners == 0)
        free_worker(worker);
}

static void on_exit_of_worker(uv_process_t *process, int64_t code, int signal)
{
    struct worker *worker = process->data;
    if (signal)
        snprintf(worker->fate, sizeof worker->fate, "was killed by signal %d (%s)", signal,
                 strsignal(signal));
    else
        snprintf(worker->fate, sizeof worker->fate, "exited with status %d (see the daemon's log)",
                 (int)code);
    uv_close((uv_handle_t *)process, on_closed);
    if (worker->due_at)
        *worker->due_at = 0;
}

static void on_link_readable(uv_poll_t *watch, int status, int events)
{
    struct worker *worker = watch->data;
    char nudges[1024];
    if (recv(worker->link, nudges, sizeof nudges, MSG_DONTWAIT) <= 0)
        uv_poll_stop(watch);
    *worker->due_at = 0;
}

/* Returns the board's descriptor, or -1. Sealed, so that a worker cannot make the daemon fault. */
static int create_board(struct worker *worker)
{
    int file = memfd_create("syncbn-board", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return -1;
    struct board *board = MAP_FAILED;
    if (ftruncate(file, sizeof *board) == 0 &&
        fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (board == MAP_FAILED) {
        close(file);
        return -1;
    }
    worker->board = board;
    return file;
}

static uv_stdio_container_t inherit(int descriptor)
{
    return (uv_stdio_container_t){.flags = UV_INHERIT_FD, .data.fd = descriptor};
}

static int spawn(struct worker *worker, const struct server *server, const int *descriptors,
                 const int *segments)
{
    struct assignment *assignment = &worker->board->assignment;
    /* Transports log to standard output. */
    uv_stdio_container_t stdio[WORKER_FIRST_SEGMENT + SBN_MAX_NODE_RANKS] = {
        [STDOUT_FILENO] = inherit(STDERR_FILENO), [STDERR_FILENO] = inherit(STDERR_FILENO)};
    for (int place = WORKER_LINK; place < WORKER_FIRST_SEGMENT; place++)
        stdio[place] = inherit(descriptors[place]);
    for (uint32_t rank = 0; rank < assignment->ranks; rank++)
        stdio[WORKER_FIRST_SEGMENT + rank] = inherit(segments[rank]);
    char program[32];
    snprintf(program, sizeof program, "/proc/self/fd/%d", WORKER_PROGRAM);
    /* The name is only for ps. UCX would read settings from the working directory. */
    char *arguments[] = {"syncbnd-worker", assignment->name, NULL};
    uv_process_options_t options = {.exit_cb = on_exit_of_worker,
                                    .file = program,
                                    .args = arguments,
                                    .env = server->worker_environment,
                                    .cwd = "/",
                                    .stdio_count = WORKER_FIRST_SEGMENT + (int)assignment->ranks,
                                    .stdio = stdio};
    return uv_spawn(server->loop, &worker->process, &options);
}

struct worker *worker_start(struct server *server, const struct assignment *assignment,
                            const int *segments, int doorbell, uint64_t *due_at,
                            struct sbn_error *error)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker) {
        sbn_error_set(error, SBN_ERR_SYSTEM, "the daemon is out of memory for a worker");
        return NULL;
    }
    worker->process.data = worker->link_watch.data = worker;
    int board_file = create_board(worker);
    int link[2] = {-1, -1};
    int result;
    if (board_file < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, link) != 0)
        result = uv_translate_sys_error(errno);
    else
        result = uv_poll_init(server->loop, &worker->link_watch, link[0]);
    worker->link = link[0];
    if (result == 0 && worker->board) {
        worker->board->version = BOARD_VERSION;
        worker->board->log_level = server->log_level;
        worker->board->assignment = *assignment;
        /* A spawn that fails leaves a handle to close, too. */
        worker->owners = 2;
        result = spawn(worker, server,
                       (const int[]){[WORKER_LINK] = link[1],
                                     [WORKER_DOORBELL] = doorbell,
                                     [WORKER_BOARD] = board_file,
                                     [WORKER_PROGRAM] = server->worker_program},
                       segments);
    }
    if (link[1] >= 0)
        close(link[1]);
    if (board_file >= 0)
        close(board_file);

    if (result == 0) {
        worker->due_at = due_at;
        uv_poll_start(&worker->link_watch, UV_READABLE, on_link_readable);
        return worker;
    }
    sbn_error_set(error, SBN_ERR_DAEMON, "the daemon on %s cannot start a worker: %s", server->host,
                  uv_strerror(result));
    if (worker->owners) {
        uv_close((uv_handle_t *)&worker->process, on_closed);
        uv_close((uv_handle_t *)&worker->link_watch, on_closed);
    } else {
        free_worker(worker);
    }
    return NULL;
}

struct board *worker_board(const struct worker *worker)
{
    return worker->board;
}

int worker_pid(const struct worker *worker)
{
    return worker->process.pid;
}

void worker_nudge(struct worker *worker)
{
    /* If the socket is full, a nudge is waiting already. */
    send(worker->link, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

const char *worker_fate(const struct worker *worker)
{
    return *worker->fate ? worker->fate : NULL;
}

bool worker_has_hung_up(const struct worker *worker)
{
    return poll(&(struct pollfd){worker->link, POLLRDHUP, 0}, 1, 0) > 0;
}

bool worker_is_stopped(const struct worker *worker)
{
    siginfo_t child = {0};
    return waitid(P_PID, worker->process.pid, &child, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
           child.si_pid != 0;
}

void worker_release(struct worker *worker)
{
    worker->due_at = NULL;
    /* It holds nothing worth saving. This also ends one that is stopped, or hangs in a transport.
     */
    if (!*worker->fate)
        uv_process_kill(&worker->process, SIGKILL);
    uv_close((uv_handle_t *)&worker->link_watch, on_closed);
}
