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

const char *daemon_log(void)
{
    static char text[1 << 18];
    ssize_t length = pread(test_daemon.log, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

void daemon_restart(void)
{
    size_t old = strlen(daemon_log());
    test_daemon.pid =
        start_program(test_daemon.log,
                      (const char *[]){built("bin/syncbnd"), "--socket", test_daemon.socket, NULL});
    EVENTUALLY(strstr(daemon_log() + old, "is listening") || !is_alive(test_daemon.pid));
    EXPECT_TEXT(daemon_log() + old, "is listening");
}

int daemon_start(void **state)
{
    test_daemon = (struct test_daemon){.directory = "/tmp/syncbn-test-XXXXXX"};
    EXPECT(mkdtemp(test_daemon.directory) && chmod(test_daemon.directory, 0755) == 0);
    snprintf(test_daemon.socket, sizeof test_daemon.socket, "%s/syncbnd.sock",
             test_daemon.directory);
    setenv("SYNCBN_SOCKET", test_daemon.socket, 1);
    test_daemon.log = memfd_create("log", MFD_CLOEXEC);
    EXPECT(test_daemon.log >= 0 && fcntl(test_daemon.log, F_SETFL, O_APPEND) == 0);
    daemon_restart();
    return 0;
}

int daemon_stop(int signal)
{
    EXPECT(test_daemon.pid > 0);
    /* In this order: a later SIGCONT could cancel the stop that the leak check waits for. */
    kill(test_daemon.pid, SIGCONT);
    kill(test_daemon.pid, signal);
    int status = wait_for_child(test_daemon.pid);
    test_daemon.pid = 0;
    return status;
}

int daemon_finish(void **state)
{
    if (!test_daemon.pid)
        daemon_restart();
    /* A worker's sanitizer reports go to the same log. An empty directory shows a tidy exit. */
    bool clean = daemon_stop(SIGTERM) == 0 && !strstr(daemon_log(), "Sanitizer") &&
                 !strstr(daemon_log(), "runtime error") && rmdir(test_daemon.directory) == 0;
    if (!clean)
        fprintf(stderr, "# the daemon did not end cleanly:\n%s", daemon_log());
    close(test_daemon.log);
    return clean ? 0 : -1;
}

json_t *daemon_status(void)
{
    static json_t *status;
    json_decref(status);
    const struct outcome *outcome = SYNCBNCTL("status", "--json");
    status = json_loads(outcome->output, 0, NULL);
    if (outcome->status != 0 || !status)
        expect_failed(__FILE__, __LINE__, "syncbnctl status gave: %s", outcome->output);
    return status;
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
