/* syncbnd: admits ranks, starts a worker for each group, and answers probes. */
#include "daemon/syncbnd/connection.h"
#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/listener.h"
#include "proto/clock.h"
#include "proto/endpoint.h"

#include <getopt.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { EXIT_USAGE = 64 };

static const char usage[] =
    "Usage: syncbnd [--socket PATH | --private]\n"
    "Serves synchronized batch normalization to this node's trainers, in the foreground.\n"
    "\n"
    "  --socket PATH  where to listen (default: SYNCBN_SOCKET, or " SBN_DEFAULT_SOCKET ")\n"
    "  --private      serve this user alone, on a new socket whose path goes to standard\n"
    "                 output, until the pipe on standard input closes\n"
    "  --version\n"
    "  --help\n";

struct daemon {
    struct server server;
    struct listener listener;
    uv_signal_t interrupt, terminate;

    bool is_private;
    char private_directory[PATH_MAX / 2];
    char private_socket[PATH_MAX];
    uv_poll_t lifeline;
};

/* Returns an exit status, or -1 to go on. */
static int parse_arguments(struct daemon *daemon, int argc, char **argv)
{
    static const struct option options[] = {{"socket", required_argument, NULL, 's'},
                                            {"private", no_argument, NULL, 'p'},
                                            {"version", no_argument, NULL, 'v'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    const char *socket = NULL;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 's') {
            socket = optarg;
        } else if (option == 'p') {
            daemon->is_private = true;
        } else if (option == '?') {
            fputs(usage, stderr);
            return EXIT_USAGE;
        } else {
            fputs(option == 'v' ? "syncbnd " SBN_VERSION "\n" : usage, stdout);
            return EXIT_SUCCESS;
        }
    }
    if (optind < argc)
        log_error("unexpected argument \"%s\"; see syncbnd --help", argv[optind]);
    else if (socket && daemon->is_private)
        log_error("--private chooses its own socket, so it cannot go with --socket");
    else
        daemon->server.socket_path = sbn_socket_path(socket);
    return daemon->server.socket_path ? -1 : EXIT_USAGE;
}

static sbn_status find_worker(struct server *server, struct sbn_error *error)
{
    char self[PATH_MAX / 2];
    size_t size = sizeof self;
    int result = uv_exepath(self, &size);
    if (result != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot find this program's path: %s",
                        uv_strerror(result));
    snprintf(server->worker_path, sizeof server->worker_path, "%s/../libexec/syncbn/syncbnd-worker",
             dirname(self));
    if (access(server->worker_path, X_OK) != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot run %s (%m); install it with syncbnd",
                        server->worker_path);
    return SBN_OK;
}

static sbn_status choose_private_socket(struct daemon *daemon, struct sbn_error *error)
{
    /* Job schedulers set TMPDIR to paths that leave no room in a socket's address. */
    enum { LONGEST_PARENT = 72 };
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' || strlen(parent) > LONGEST_PARENT || strchr(parent, '\n'))
        parent = "/tmp";
    snprintf(daemon->private_directory, sizeof daemon->private_directory, "%s/syncbn-XXXXXX",
             parent);
    if (!mkdtemp(daemon->private_directory))
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot make a directory in %s: %m", parent);
    snprintf(daemon->private_socket, sizeof daemon->private_socket, "%s/syncbnd.sock",
             daemon->private_directory);
    daemon->server.socket_path = daemon->private_socket;
    return SBN_OK;
}

static void stop(struct daemon *daemon)
{
    struct server *server = &daemon->server;
    listener_close(&daemon->listener);
    uv_close((uv_handle_t *)&daemon->interrupt, NULL);
    uv_close((uv_handle_t *)&daemon->terminate, NULL);
    if (daemon->is_private)
        uv_close((uv_handle_t *)&daemon->lifeline, NULL);

    /* All hear first, so that none is told instead that its peers have died. */
    struct sbn_error farewell;
    sbn_error_set(&farewell, SBN_ERR_DAEMON, "syncbnd on %s was stopped", server->host);
    groups_fail_all(server, &farewell);
    while (server->connections)
        connection_close(server->connections, LEFT);
}

static void on_signal(uv_signal_t *handle, int number)
{
    log_info("stopping: %s", strsignal(number));
    stop(handle->data);
}

static void on_lifeline(uv_poll_t *watch, int status, int events)
{
    char ignored[64];
    if (status < 0 || read(STDIN_FILENO, ignored, sizeof ignored) == 0)
        stop(watch->data);
}

static void watch_signal(struct daemon *daemon, uv_signal_t *handle, int number)
{
    uv_signal_init(daemon->server.loop, handle);
    handle->data = daemon;
    uv_signal_start(handle, on_signal, number);
}

static sbn_status start(struct daemon *daemon, struct sbn_error *error)
{
    struct server *server = &daemon->server;
    server->loop = uv_default_loop();
    server->started_at = sbn_now();
    server->log_level = daemon->is_private ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO;
    log_from(server->log_level);
    gethostname(server->host, sizeof server->host - 1);
    if (!server->loop)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot start the event loop: %m");
    if (find_worker(server, error))
        return error->status;
    watch_signal(daemon, &daemon->interrupt, SIGINT);
    watch_signal(daemon, &daemon->terminate, SIGTERM);
    if (!daemon->is_private)
        return listener_open(&daemon->listener, server, error);

    if (uv_poll_init(server->loop, &daemon->lifeline, STDIN_FILENO) != 0)
        return sbn_fail(error, SBN_ERR_ARGUMENT, "--private needs a pipe on standard input");
    daemon->lifeline.data = daemon;
    uv_poll_start(&daemon->lifeline, UV_READABLE, on_lifeline);
    if (choose_private_socket(daemon, error) || listener_open(&daemon->listener, server, error))
        return error->status;
    puts(server->socket_path);
    fflush(stdout);
    return SBN_OK;
}

static void prepare_process(void)
{
    /* Group ids in this process's memory are rights to join. */
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGPIPE, SIG_IGN);
    /* A rank takes up to three descriptors, so the usual 1,024 do not go far. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

int main(int argc, char **argv)
{
    static struct daemon daemon;
    int status = parse_arguments(&daemon, argc, argv);
    if (status >= 0)
        return status;
    prepare_process();

    struct sbn_error error;
    status = start(&daemon, &error) ? EXIT_FAILURE : EXIT_SUCCESS;
    if (status == EXIT_SUCCESS) {
        log_info("version " SBN_VERSION " is listening on %s", daemon.server.socket_path);
        uv_run(daemon.server.loop, UV_RUN_DEFAULT);
        uv_loop_close(daemon.server.loop);
    } else {
        log_error("%s", error.text);
    }
    if (daemon.private_socket[0])
        rmdir(daemon.private_directory);
    return status;
}
