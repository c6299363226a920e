#include "tests/support/switch.h"

#include "tests/support/expect.h"
#include "tests/support/process.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const kinds[] = {"net", "uts", "mnt"};
static int namespaces[MOST_HOSTS][COUNT_OF(kinds)];

static void run_shell(const char *script)
{
    const struct outcome *outcome =
        RUN("sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; eval \"$0\"", script);
    if (outcome->status != 0)
        expect_failed(__FILE__, __LINE__, "%s gave: %s", script, outcome->output);
}

static bool write_quietly(const char *path, const char *text)
{
    int file = open(path, O_WRONLY | O_CLOEXEC);
    bool written = file >= 0 && write(file, text, strlen(text)) > 0;
    if (file >= 0)
        close(file);
    return written;
}

/* UCX finds interfaces in /sys, which shows the network of whoever mounted it. */
static bool move_to_own_network(void)
{
    return unshare(CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWUTS) == 0 &&
           mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("sysfs", "/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) == 0;
}

static bool move_to_bridge(void)
{
    const char *user = TEXT("0 %u 1", getuid()), *group = TEXT("0 %u 1", getgid());
    return move_to_own_network() ||
           (unshare(CLONE_NEWUSER) == 0 && write_quietly("/proc/self/setgroups", "deny") &&
            write_quietly("/proc/self/uid_map", user) &&
            write_quietly("/proc/self/gid_map", group) && move_to_own_network());
}

static void publish_names(int hosts)
{
    char path[] = "/tmp/syncbn-hosts-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    EXPECT(file);
    fprintf(file, "127.0.0.1 localhost\n");
    for (int host = 0; host < hosts; host++)
        fprintf(file, "10.77.0.%d node-%d\n", host + 1, host);
    fclose(file);
    EXPECT(mount(path, "/etc/hosts", "none", MS_BIND, NULL) == 0);
    unlink(path);
}

static void create_host(int host)
{
    pid_t child = fork_child();
    if (child == 0) {
        const char *name = TEXT("node-%d", host);
        EXPECT(move_to_own_network() && sethostname(name, strlen(name)) == 0);
        raise(SIGSTOP);
        run_shell(TEXT("ip link set lo up; ip address add 10.77.0.%d/24 dev eth0; "
                       "ip address add 10.77.0.%d/24 dev eth0; ip link set eth0 up; "
                       "ip address add fd77::%d/64 dev eth0 nodad",
                       host + 101, host + 1, host + 1));
        EVENTUALLY(strstr(RUN("cat", "/sys/class/net/eth0/operstate")->output, "up"));
        _exit(EXIT_SUCCESS);
    }
    int status;
    EXPECT(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    for (int kind = 0; kind < COUNT_OF(kinds); kind++)
        namespaces[host][kind] = open(TEXT("/proc/%d/ns/%s", child, kinds[kind]), O_CLOEXEC);
    run_shell(TEXT("ip link add port%d type veth peer name eth0 netns %d; "
                   "ip link set port%d master bridge0 up",
                   host, child, host));
    kill(child, SIGCONT);
    EXPECT(wait_for_child(child) == 0);
}

bool switch_create(int hosts)
{
    if (!move_to_bridge()) {
        printf("# this system does not let this user make network namespaces: %m\n");
        return false;
    }
    publish_names(hosts);
    run_shell("ip link set lo up; ip link add bridge0 type bridge mcast_snooping 0; "
              "ip address add 10.77.0.254/24 dev bridge0; ip link set bridge0 up");
    for (int host = 0; host < hosts; host++)
        create_host(host);
    return true;
}

void switch_enter(int host)
{
    for (int kind = 0; kind < COUNT_OF(kinds); kind++)
        EXPECT(setns(namespaces[host][kind], 0) == 0);
}

const char *switch_entrance(int host, char *out, size_t size)
{
    const char *own = TEXT("/proc/%d/fd", getpid());
    return format_text(out, size, "nsenter --net=%s/%d --uts=%s/%d --mount=%s/%d", own,
                       namespaces[host][0], own, namespaces[host][1], own, namespaces[host][2]);
}

void switch_run(int host, const char *script)
{
    pid_t child = fork_child();
    if (child == 0) {
        switch_enter(host);
        setenv("n", TEXT("%d", host + 1), 1);
        run_shell(script);
        _exit(EXIT_SUCCESS);
    }
    EXPECT(wait_for_child(child) == 0);
}

void switch_cut(int host, bool cut)
{
    run_shell(TEXT("ip link set port%d %s", host, cut ? "nomaster" : "master bridge0"));
}

uint64_t switch_bytes_from(int host)
{
    return proc_number(getpid(), "net/dev", TEXT("port%d:", host));
}
