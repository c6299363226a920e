/* syncbnd: admits ranks, starts a worker for each group, and answers probes. */
#include "daemon/peers/greeting.h"
#include "daemon/syncbnd/group.h"
#include "daemon/syncbnd/http.h"
#include "daemon/syncbnd/listener.h"
#include "daemon/syncbnd/supervisor.h"
#include "daemon/syncbnd/worker.h"
#include "proto/clock.h"
#include "proto/endpoint.h"

#include <getopt.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { EXIT_USAGE = 64 };

static const char usage[] =
    "Usage: syncbnd [--config FILE] [--socket PATH] [--private] [--check-config]\n"
    "Serves synchronized batch normalization to this node's trainers, in the foreground.\n"
    "\n"
    "  --config FILE   read the settings for a cluster, for HTTP, and the limits for each user\n"
    "  --socket PATH   where to listen (default: SYNCBN_SOCKET, or " SBN_DEFAULT_SOCKET ")\n"
    "  --private       serve one job: print the socket's name, and stop once the pipe on standard\n"
    "                  input has closed and the ranks have gone\n"
    "  --check-config  check the file and the key, print the settings in effect, and exit\n"
    "  --version\n"
    "  --help\n";

struct daemon {
    struct server server;
    struct listener listener;
    struct http http;
    struct supervisor supervisor;
    uv_signal_t interrupt, terminate;

    const char *config_path;
    bool only_checks;

    bool is_private;
    char private_socket[64];
    uv_poll_t lifeline;
    uv_timer_t lingering;
};

/* Returns an exit status, or -1 to go on. */
static int parse_arguments(struct daemon *daemon, int argc, char **argv)
{
    static const struct option options[] = {{"socket", required_argument, NULL, 's'},
                                            {"private", no_argument, NULL, 'p'},
                                            {"config", required_argument, NULL, 'c'},
                                            {"check-config", no_argument, NULL, 'k'},
                                            {"version", no_argument, NULL, 'v'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    const char *socket = NULL;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 's') {
            socket = optarg;
        } else if (option == 'c') {
            daemon->config_path = optarg;
        } else if (option == 'k') {
            daemon->only_checks = true;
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
    if (daemon->only_checks && !daemon->config_path && optind < argc)
        daemon->config_path = argv[optind++];
    daemon->server.socket_path = daemon->is_private ? socket : sbn_socket_path(socket);
    if (optind < argc)
        log_error("unexpected argument \"%s\"; see syncbnd --help", argv[optind]);
    else if (daemon->only_checks && !daemon->config_path)
        log_error("--check-config needs a file: syncbnd --check-config FILE");
    else
        return -1;
    return EXIT_USAGE;
}

static void stop(struct daemon *daemon)
{
    supervisor_tell_stopping(&daemon->supervisor);
    http_close(&daemon->http);
    listener_close(&daemon->listener, groups_have_ranks(&daemon->server));
    if (daemon->is_private) {
        uv_close((uv_handle_t *)&daemon->lifeline, NULL);
        uv_close((uv_handle_t *)&daemon->lingering, NULL);
    } else {
        uv_close((uv_handle_t *)&daemon->interrupt, NULL);
        uv_close((uv_handle_t *)&daemon->terminate, NULL);
    }
    server_stop(&daemon->server);
}

static void on_signal(uv_signal_t *handle, int number)
{
    log_info("stopping: %s", strsignal(number));
    stop(handle->data);
}

static void stop_if_idle(uv_timer_t *timer)
{
    struct daemon *daemon = timer->data;
    if (!daemon->server.groups && !coordinator_is_needed(&daemon->server.coordinator, sbn_now()))
        stop(daemon);
}

/* The rank that started it may be the first to go, and the others must be told that. */
static void on_lifeline(uv_poll_t *watch, int status, int events)
{
    enum { LOOK_EVERY_MILLISECONDS = 100 };
    struct daemon *daemon = watch->data;
    char ignored[64];
    if (status >= 0 && read(STDIN_FILENO, ignored, sizeof ignored) != 0)
        return;
    uv_poll_stop(watch);
    uv_timer_start(&daemon->lingering, stop_if_idle, 0, LOOK_EVERY_MILLISECONDS);
}

/* A signal just kills it, so that whoever started it can tell that from its own end. */
static sbn_status start_private(struct daemon *daemon, struct sbn_error *error)
{
    struct server *server = &daemon->server;
    if (uv_poll_init(server->loop, &daemon->lifeline, STDIN_FILENO) != 0)
        return sbn_fail(error, SBN_ERR_ARGUMENT, "--private needs a pipe on standard input");
    uv_timer_init(server->loop, &daemon->lingering);
    daemon->lifeline.data = daemon->lingering.data = daemon;
    uv_poll_start(&daemon->lifeline, UV_READABLE, on_lifeline);
    uint64_t bits;
    randombytes_buf(&bits, sizeof bits);
    snprintf(daemon->private_socket, sizeof daemon->private_socket,
             SBN_PRIVATE_SOCKET_PREFIX "%016" PRIx64, geteuid(), bits);
    if (!server->socket_path)
        server->socket_path = daemon->private_socket;
    if (listener_open(&daemon->listener, server, -1, error))
        return error->status;
    puts(server->socket_path);
    fflush(stdout);
    return SBN_OK;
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
    server->start_date = time(NULL);
    gethostname(server->host, sizeof server->host - 1);
    if (!server->loop)
        return sbn_fail(error, SBN_ERR_SYSTEM, "cannot start the event loop: %m");
    if (supervisor_find_socket(&daemon->supervisor, error) || workers_prepare(server, error) ||
        server_start(server, error) || http_open(&daemon->http, server, error))
        return error->status;
    if (daemon->is_private)
        return start_private(daemon, error);
    if (daemon->supervisor.socket >= 0)
        server->socket_path = daemon->supervisor.address.sun_path;
    watch_signal(daemon, &daemon->interrupt, SIGINT);
    watch_signal(daemon, &daemon->terminate, SIGTERM);
    return listener_open(&daemon->listener, server, daemon->supervisor.socket, error);
}

static void prepare_process(void)
{
    /* This process's memory holds the key, and ids, which are rights to join. */
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGPIPE, SIG_IGN);
    /* The pool looks names up. One that is slow must not hold up the others. */
    setenv("UV_THREADPOOL_SIZE", "32", 0);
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
    daemon.server.log_level = daemon.is_private ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO;
    log_begin(daemon.server.log_level);
    /* A private daemon is no service, even if its job is. */
    if (daemon.is_private)
        unsetenv("NOTIFY_SOCKET");
    else if (!daemon.config_path)
        daemon.config_path = supervisor_config_path();

    struct sbn_error error;
    const struct config *config = &daemon.server.config;
    if (config_load(&daemon.server.config, daemon.config_path, &error)) {
        log_error("%s", error.text);
        return EXIT_FAILURE;
    }
    if (daemon.only_checks) {
        config_print(config);
        return EXIT_SUCCESS;
    }
    status = start(&daemon, &error) ? EXIT_FAILURE : EXIT_SUCCESS;
    if (status == EXIT_SUCCESS) {
        if (config->clustered)
            log_info("peers reach this node at %s, bound to %s; the transport is %s",
                     config->cluster.advertised, ADDRESS_TEXT(&config->cluster.listen),
                     transport_name(config->cluster.transport));
        if (config->http.port)
            log_info("probes and metrics are at http://%s/", ADDRESS_TEXT(&config->http));
        supervisor_tell_ready(&daemon.supervisor, daemon.server.loop);
        log_info("version " SBN_VERSION " is listening on %s", daemon.server.socket_path);
        uv_run(daemon.server.loop, UV_RUN_DEFAULT);
        uv_loop_close(daemon.server.loop);
    } else {
        log_error("%s", error.text);
    }
    return status;
}
