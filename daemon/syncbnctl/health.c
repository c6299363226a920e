/* `syncbnctl health`. Each check runs in a process of its own, so the verdict comes in time even if
 * the daemon is frozen or a driver hangs in the kernel. */
#include "daemon/syncbnctl/checks.h"
#include "daemon/syncbnctl/report.h"
#include "proto/clock.h"
#include "proto/endpoint.h"
#include "proto/text.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const verdicts[] = {"ok", "degraded", "down"};

struct trial {
    const char *name;
    check *run;
    pid_t pid;
    int pipe;
    struct result {
        bool is_well;
        double seconds;
        struct sbn_error finding;
    } result;
};

static _Noreturn void become_check(const struct settings *settings, check *run, int out)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Whoever reads our output waits for every process that holds it. */
    int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
    dup2(nowhere, STDOUT_FILENO);
    dup2(nowhere, STDERR_FILENO);
    uint64_t started = sbn_now();
    struct result result = {0};
    result.is_well = run(settings, &result.finding);
    result.seconds = sbn_seconds(sbn_now() - started);
    _exit(write(out, &result, sizeof result) != sizeof result);
}

static void begin(struct trial *trial, const struct settings *settings)
{
    int ends[2] = {-1, -1};
    trial->pid = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (trial->pid == 0)
        become_check(settings, trial->run, ends[1]);
    if (trial->pid < 0)
        sbn_error_set(&trial->result.finding, SBN_ERR_SYSTEM, "cannot start a process: %m");
    close(ends[1]);
    trial->pipe = ends[0];
}

static void finish(struct trial *trial, const struct settings *settings, uint64_t deadline)
{
    struct result *result = &trial->result;
    struct timespec left = sbn_timespec(sbn_time_left(deadline, sbn_now()));
    if (trial->pid < 0)
        return;
    if (ppoll(&(struct pollfd){trial->pipe, POLLIN, 0}, 1, &left, NULL) <= 0) {
        kill(trial->pid, SIGKILL);
        result->seconds = settings->timeout;
        sbn_error_set(&result->finding, SBN_ERR_TIMEOUT,
                      "the %s check, through the daemon at %s, did not finish within %g s",
                      trial->name, sbn_socket_path(settings->socket), settings->timeout);
    } else if (read(trial->pipe, result, sizeof *result) != sizeof *result) {
        sbn_error_set(&result->finding, SBN_ERR_SYSTEM, "the %s check crashed", trial->name);
    } else if (trial->run != check_gpus) {
        /* A container's first process may reap nobody. A GPU's context may take long to go. */
        waitpid(trial->pid, NULL, 0);
    }
    close(trial->pipe);
}

static void print_json(const struct trial *trials, int count, int status)
{
    json_t *checks = json_object();
    for (const struct trial *trial = trials; trial < trials + count; trial++)
        json_object_set_new(checks, trial->name,
                            json_pack("{sb sf ss}", "ok", trial->result.is_well, "seconds",
                                      trial->result.seconds, "finding",
                                      SBN_PRINTABLE(trial->result.finding.text)));
    json_t *report = json_pack("{ss so}", "status", verdicts[status], "checks", checks);
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_DIGITS);
    printf("\n");
    json_decref(report);
}

/* One line, as a scheduler wants it for a reason. */
static void print_line(const struct trial *trials, int count, int status)
{
    printf("%s", verdicts[status]);
    const char *before = ": ";
    for (const struct trial *trial = trials; trial < trials + count; trial++) {
        const struct result *result = &trial->result;
        bool matters = status == EXIT_SUCCESS ? trial->run != check_daemon : !result->is_well;
        if (!matters || (status == EXIT_DOWN && trial != trials))
            continue;
        printf("%s%s", before, SBN_PRINTABLE(result->finding.text));
        if (result->is_well)
            printf(" in %.1f ms", result->seconds * 1000);
        before = "; ";
    }
    printf("\n");
}

int command_health(const struct settings *settings)
{
    uint64_t deadline = sbn_now() + (uint64_t)(settings->timeout * (double)SBN_SECOND);
    struct trial trials[4] = {{.name = "exchange", .run = check_exchange},
                              {.name = "daemon", .run = check_daemon}};
    int count = 2, status = EXIT_SUCCESS;
    if (settings->peer)
        trials[count++] = (struct trial){.name = "peer", .run = check_peer};
    if (settings->gpu)
        trials[count++] = (struct trial){.name = "gpu", .run = check_gpus};
    for (int i = 0; i < count; i++)
        begin(&trials[i], settings);
    for (int i = 0; i < count; i++) {
        finish(&trials[i], settings, deadline);
        if (!trials[i].result.is_well && !status)
            status = i == 0 ? EXIT_DOWN : EXIT_DEGRADED;
    }
    (settings->json ? print_json : print_line)(trials, count, status);
    return status;
}
