#include "tests/support/daemon.h"

#include "tests/support/expect.h"
#include "tests/support/process.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct test_daemon test_daemon;

const char *daemon_log_of(const struct test_daemon *daemon)
{
    static char text[1 << 20];
    ssize_t length = pread(daemon->log, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

void daemon_set_up(struct test_daemon *daemon)
{
    *daemon = (struct test_daemon){.directory = "/tmp/syncbn-test-XXXXXX"};
    EXPECT(mkdtemp(daemon->directory) && chmod(daemon->directory, 0755) == 0);
    snprintf(daemon->socket, sizeof daemon->socket, "%s/syncbnd.sock", daemon->directory);
    daemon->log = memfd_create("log", MFD_CLOEXEC);
    EXPECT(daemon->log >= 0 && fcntl(daemon->log, F_SETFL, O_APPEND) == 0);
}

void daemon_configure(struct test_daemon *daemon, const char *text)
{
    snprintf(daemon->config, sizeof daemon->config, "%s/syncbnd.conf", daemon->directory);
    write_file(daemon->config, text, 0644);
}

static bool has_started(const struct test_daemon *daemon, off_t from)
{
    static char text[1 << 14];
    ssize_t length = pread(daemon->log, text, sizeof text - 1, from);
    text[length > 0 ? length : 0] = '\0';
    return strstr(text, "is listening");
}

void daemon_launch(struct test_daemon *daemon)
{
    off_t old = lseek(daemon->log, 0, SEEK_END);
    const char *program = built(daemon->program ? daemon->program : "bin/syncbnd");
    daemon->pid = fork_child();
    if (daemon->pid == 0) {
        if (daemon->prepare)
            daemon->prepare(daemon);
        become_program(daemon->log,
                       (const char *[]){program, "--socket", daemon->socket,
                                        *daemon->config ? "--config" : NULL, daemon->config, NULL});
    }
    EVENTUALLY(has_started(daemon, old) || !is_alive(daemon->pid));
    if (!has_started(daemon, old))
        expect_failed(__FILE__, __LINE__, "the daemon did not start: %s", daemon_log_of(daemon));
}

int daemon_end(struct test_daemon *daemon, int signal)
{
    EXPECT(daemon->pid > 0);
    /* In this order: a later SIGCONT could cancel the stop that the leak check waits for. */
    if (signal != SIGKILL)
        kill(daemon->pid, SIGCONT);
    kill(daemon->pid, signal);
    int status = wait_for_child(daemon->pid);
    daemon->pid = 0;
    return status;
}

bool daemon_tear_down(struct test_daemon *daemon)
{
    if (!daemon->pid)
        daemon_launch(daemon);
    int status = daemon_end(daemon, SIGTERM);
    /* It may not have seen the last ranks go, and have left its socket for a successor. */
    if (status == 0 && access(daemon->socket, F_OK) == 0) {
        daemon_launch(daemon);
        status = daemon_end(daemon, SIGTERM);
    }
    if (*daemon->config)
        unlink(daemon->config);
    /* A worker's sanitizer reports go to the same log. An empty directory shows a tidy exit. */
    const char *log = daemon_log_of(daemon);
    bool clean = status == 0 && !strstr(log, "Sanitizer") && !strstr(log, "runtime error") &&
                 rmdir(daemon->directory) == 0;
    if (!clean)
        fprintf(stderr, "# the daemon did not end cleanly:\n");
    if (!clean || getenv("TEST_SHOW_LOGS"))
        fputs(log, stderr);
    close(daemon->log);
    return clean;
}

json_t *daemon_status_of(const struct test_daemon *daemon)
{
    static json_t *status;
    json_decref(status);
    const struct outcome *outcome = SYNCBNCTL("status", "--json", "--socket", daemon->socket);
    status = json_loads(outcome->output, 0, NULL);
    if (outcome->status != 0 || !status)
        expect_failed(__FILE__, __LINE__, "syncbnctl status gave: %sThe log: %s", outcome->output,
                      daemon_log_of(daemon));
    return status;
}

int daemon_start(void **state)
{
    daemon_set_up(&test_daemon);
    setenv("SYNCBN_SOCKET", test_daemon.socket, 1);
    daemon_launch(&test_daemon);
    return 0;
}

int daemon_finish(void **state)
{
    return daemon_tear_down(&test_daemon) ? 0 : -1;
}

int daemon_stop(int signal)
{
    return daemon_end(&test_daemon, signal);
}

void daemon_restart(void)
{
    daemon_launch(&test_daemon);
}

const char *daemon_log(void)
{
    return daemon_log_of(&test_daemon);
}

json_t *daemon_status(void)
{
    return daemon_status_of(&test_daemon);
}

json_t *daemon_group(void)
{
    return json_at(daemon_status(), "groups/0");
}

json_t *json_at(json_t *root, const char *path)
{
    char *rest = TEXT("%s", path);
    for (char *key; root && (key = strsep(&rest, "/"));)
        root = json_is_array(root) ? json_array_get(root, strtoul(key, NULL, 10))
                                   : json_object_get(root, key);
    return root;
}

const char *json_text(json_t *root, const char *path)
{
    const char *text = json_string_value(json_at(root, path));
    return text ? text : "";
}

long json_number(json_t *root, const char *path)
{
    json_t *value = json_at(root, path);
    return json_is_number(value) ? (long)json_number_value(value) : -1;
}

const char *host_name(void)
{
    static char name[65];
    gethostname(name, sizeof name - 1);
    return name;
}
