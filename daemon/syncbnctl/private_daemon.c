#include "daemon/syncbnctl/private_daemon.h"

#include "daemon/common/log.h"
#include "proto/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static _Noreturn void become_daemon(int lifeline, int announcement, const char *socket)
{
    char self[PATH_MAX / 2] = {0}, path[PATH_MAX];
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0) {
        log_error("cannot find this program's path: %m");
        _exit(EXIT_FAILURE);
    }
    snprintf(path, sizeof path, "%s/syncbnd", dirname(self));
    /* Out of the terminal's reach: after Ctrl-C, ranks may still need it to save their work. */
    setsid();
    dup2(lifeline, STDIN_FILENO);
    dup2(announcement, STDOUT_FILENO);
    sigprocmask(SIG_SETMASK, &(sigset_t){0}, NULL);
    execl(path, path, "--private", *socket ? "--socket" : NULL, socket, NULL);
    log_error("cannot run %s: %m", path);
    _exit(EXIT_FAILURE);
}

static void await_end(struct private_daemon *daemon)
{
    kill(daemon->pid, SIGCONT);
    close(daemon->lifeline);
    waitpid(daemon->pid, NULL, 0);
    daemon->pid = 0;
}

bool private_daemon_start(struct private_daemon *daemon)
{
    int lifeline[2], announcement[2];
    if (pipe2(lifeline, O_CLOEXEC) != 0 || pipe2(announcement, O_CLOEXEC) != 0 ||
        (daemon->pid = fork()) < 0) {
        log_error("cannot start a private daemon: %m");
        daemon->pid = 0;
        return false;
    }
    if (daemon->pid == 0)
        become_daemon(lifeline[0], announcement[1], daemon->socket);
    close(lifeline[0]);
    close(announcement[1]);
    daemon->lifeline = lifeline[1];

    /* The line is short, and a pipe delivers it whole. */
    ssize_t length =
        TEMP_FAILURE_RETRY(read(announcement[0], daemon->socket, sizeof daemon->socket));
    close(announcement[0]);
    if (length > 0) {
        daemon->socket[length - 1] = '\0';
        return true;
    }
    log_error("the private daemon did not start");
    await_end(daemon);
    return false;
}

void private_daemon_revive(struct private_daemon *daemon)
{
    /* One that is killed while it starts gets another chance. */
    enum { TRIES = 5 };
    if (daemon->pid <= 0 || waitpid(daemon->pid, NULL, WNOHANG) <= 0)
        return;
    log_warning("the private daemon (pid %d) has died; starting another", daemon->pid);
    close(daemon->lifeline);
    for (int i = 0; i < TRIES && !private_daemon_start(daemon); i++)
        sbn_sleep(100 * SBN_MILLISECOND);
}

void private_daemon_stop(struct private_daemon *daemon)
{
    if (daemon->pid > 0)
        await_end(daemon);
    if (!*daemon->socket)
        return;
    /* A daemon that was killed has left these. */
    char lock[PATH_MAX + 8];
    snprintf(lock, sizeof lock, "%s.lock", daemon->socket);
    unlink(lock);
    unlink(daemon->socket);
    rmdir(dirname(daemon->socket));
}
