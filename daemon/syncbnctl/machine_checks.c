#include "daemon/syncbnctl/machine_checks.h"

#include "proto/segment_file.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <glob.h>
#include <linux/seccomp.h>
#include <math.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { LANDLOCK_ASKS_VERSION = 1 };

/* Below these, a job with many ranks or data loaders may run out. */
enum { ENOUGH_FILES = 1024, ENOUGH_PROCESSES = 1024, ENOUGH_LOCKED_BYTES = 64 << 20 };

/* Empty if it cannot be read. It lasts until the next call. */
static const char *first_line(const char *folder, const char *name)
{
    static char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file || !fgets(line, sizeof line, file))
        *line = '\0';
    if (file)
        fclose(file);
    line[strcspn(line, "\n")] = '\0';
    return line;
}

/* Of the paths that match, those for which `counts` is true, or all if it is NULL. */
static int count_paths(const char *pattern, bool (*counts)(const char *path))
{
    glob_t found = {0};
    int count = 0;
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        count += !counts || counts(found.gl_pathv[i]);
    globfree(&found);
    return count;
}

static bool is_nvidia_gpu(const char *device)
{
    return strcmp(first_line(device, "vendor"), "0x10de") == 0 &&
           strncmp(first_line(device, "class"), "0x03", 4) == 0;
}

bool has_nvidia_gpu(void)
{
    return count_paths("/sys/bus/pci/devices/*", is_nvidia_gpu) > 0;
}

const char *find_other_accelerator(void)
{
    if (access("/dev/kfd", R_OK | W_OK) == 0)
        return "an AMD GPU";
    if (count_paths("/sys/bus/pci/drivers/habanalabs/*:*", NULL) > 0)
        return "an Intel Gaudi";
    return NULL;
}

static struct rlimit limit_of(int resource)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(resource, &limit);
    return limit;
}

/* How to reach `enough`. Only root can raise a hard limit. */
static const char *who_can_raise(struct rlimit limit, rlim_t enough)
{
    return limit.rlim_max < enough ? ", once the administrator or the container allows that" : "";
}

/* CAP_IPC_LOCK, which a worker keeps, lifts the limit. This touches no memory. */
static bool can_lock(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bool can = memory != MAP_FAILED && syscall(SYS_mlock2, memory, size, MLOCK_ONFAULT) == 0;
    if (memory != MAP_FAILED)
        munmap(memory, size);
    return can;
}

/* The lowest limit that `read` finds in this process's control group and those above it, in either
 * version of cgroups. */
static double cgroup_limit(const char *controller, double (*read)(const char *folder))
{
    double lowest = INFINITY;
    FILE *file = fopen("/proc/self/cgroup", "re");
    for (char line[PATH_MAX], *group; file && (group = fgets(line, sizeof line, file));) {
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !strstr(controllers, controller)))
            continue;
        char folder[2 * PATH_MAX];
        int root = snprintf(folder, PATH_MAX, "/sys/fs/cgroup/%s", controllers);
        snprintf(folder + root, PATH_MAX, "%.*s/", (int)strcspn(group, "\n"), group);
        for (char *end; (end = strrchr(folder + root, '/'));) {
            *end = '\0';
            double limit = read(folder);
            lowest = limit > 0 ? fmin(lowest, limit) : lowest;
        }
    }
    if (file)
        fclose(file);
    return lowest;
}

static bool is_active_port(const char *port)
{
    return strstr(first_line(port, "state"), "ACTIVE");
}

static bool is_usable_device(const char *path)
{
    return access(path, R_OK | W_OK) == 0;
}

/* Returns whether a worker that this process started could use the ports. */
static bool append_rdma_obstacles(struct sbn_error *finding)
{
    size_t before = strlen(finding->text);
    if (!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL))
        sbn_error_append(finding, "; libibverbs does not load (%s), so install rdma-core",
                         dlerror());
    if (count_paths("/dev/infiniband/uverbs*", is_usable_device) == 0)
        sbn_error_append(finding, "; this user cannot open /dev/infiniband/uverbs*, so load "
                                  "ib_uverbs, or give the container those devices");
    struct rlimit locked = limit_of(RLIMIT_MEMLOCK);
    if (locked.rlim_cur < ENOUGH_LOCKED_BYTES && !can_lock(ENOUGH_LOCKED_BYTES))
        sbn_error_append(finding, "; only %d KiB can be locked, so run `ulimit -l unlimited`%s",
                         (int)(locked.rlim_cur >> 10), who_can_raise(locked, RLIM_INFINITY));
    return strlen(finding->text) == before;
}

static void append_ucx_settings(struct sbn_error *finding)
{
    static const char *const names[] = {"UCX_TLS", "UCX_NET_DEVICES"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (sbn_variable(names[i]))
            sbn_error_append(finding, "; %s=%s applies", names[i], sbn_variable(names[i]));
}

bool check_fabric(const struct settings *settings, struct sbn_error *finding)
{
    static const char pattern[] = "/sys/class/infiniband/*/ports/*";
    int ports = count_paths(pattern, NULL), active = count_paths(pattern, is_active_port);
    const char *disabled = settings->is_private ? sbn_variable("NCCL_IB_DISABLE") : NULL;
    if (disabled && strtol(disabled, NULL, 0) != 0) {
        sbn_error_set(finding, SBN_OK, "NCCL_IB_DISABLE is set, so nodes exchange over TCP");
        return true;
    }
    const char *transports = settings->is_private ? sbn_variable("UCX_TLS") : NULL;
    if (transports &&
        fnmatch("*(@(tcp|self|sm|shm|cuda*([a-z_]))?(,))", transports, FNM_EXTMATCH) == 0) {
        sbn_error_set(finding, SBN_OK, "UCX_TLS is %s, so nodes exchange over TCP", transports);
        return true;
    }
    bool is_well = active > 0 || ports == 0;
    if (ports == 0)
        sbn_error_set(finding, SBN_OK, "there is no RDMA port, so nodes exchange over TCP");
    else
        sbn_error_set(finding, SBN_OK, "RDMA ports: %d of %d active", active, ports);
    if (!is_well)
        sbn_error_append(finding, "; check the cables and the subnet manager");
    if (active && settings->is_private)
        is_well = append_rdma_obstacles(finding);
    if (!is_well)
        sbn_error_append(finding, "; until then, groups fall back to TCP");
    if (settings->is_private)
        append_ucx_settings(finding);
    else if (active)
        sbn_error_append(finding, "; the daemon has its own libraries, limits and UCX settings, so "
                                  "try them with `syncbnctl health --peer HOST`");
    return is_well;
}

bool check_sandbox(const struct settings *settings, struct sbn_error *finding)
{
    if (is_socket_named(settings)) {
        sbn_error_set(finding, SBN_OK, "the named daemon confines its own workers");
        return true;
    }
    const char *mode = settings->is_private ? sbn_variable("SYNCBN_WORKER_SANDBOX") : NULL;
    /* The daemon's check has told of a value that means nothing. */
    if (mode && (strcasecmp(mode, "off") == 0 || strcasecmp(mode, "log") == 0)) {
        sbn_error_set(finding, SBN_OK,
                      "SYNCBN_WORKER_SANDBOX is \"%s\"; unset it to confine the workers", mode);
        return false;
    }
    /* A kernel that takes filters gets as far as the missing one. */
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, NULL) != 0 &&
        errno != EFAULT) {
        sbn_error_set(finding, settings->is_private ? SBN_ERR_SYSTEM : SBN_OK,
                      "seccomp is not available here (%m), and a private daemon's workers need it; "
                      "allow it, or leave them unconfined with SYNCBN_WORKER_SANDBOX=off");
        return false;
    }
    bool has_landlock = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_ASKS_VERSION) > 0;
    sbn_error_set(finding, SBN_OK, "%s",
                  has_landlock ? "seccomp and Landlock are available"
                               : "seccomp is available; Landlock is not, which rules out only the "
                                 "NCCL transport");
    return true;
}

/* Returns whether the limit is enough. */
static bool append_limit(struct sbn_error *finding, const char *name, int resource, int enough,
                         char option)
{
    rlim_t limit = limit_of(resource).rlim_cur;
    if (limit == RLIM_INFINITY)
        sbn_error_append(finding, "%s unlimited, ", name);
    else
        sbn_error_append(finding, "%s %llu", name, (unsigned long long)limit);
    if (limit < (rlim_t)enough)
        sbn_error_append(finding, " (raise it to %d with ulimit -%c%s)", enough, option,
                         who_can_raise(limit_of(resource), enough));
    if (limit != RLIM_INFINITY)
        sbn_error_append(finding, ", ");
    return limit >= (rlim_t)enough;
}

static double read_most_tasks(const char *folder)
{
    return strtod(first_line(folder, "pids.max"), NULL);
}

bool check_limits(const struct settings *settings, struct sbn_error *finding)
{
    int segment = sbn_memory_file_create("syncbn-doctor", sizeof(struct sbn_segment), finding);
    if (segment < 0)
        return false;
    close(segment);
    bool has_files = append_limit(finding, "open files", RLIMIT_NOFILE, ENOUGH_FILES, 'n');
    bool has_processes = append_limit(finding, "processes", RLIMIT_NPROC, ENOUGH_PROCESSES, 'u');
    double tasks = cgroup_limit("pids", read_most_tasks);
    if (tasks < ENOUGH_PROCESSES)
        sbn_error_append(finding,
                         "tasks %.0f (raise the container's or the job's pids.max to %d), ", tasks,
                         ENOUGH_PROCESSES);
    sbn_error_append(finding, "file size sufficient");
    return has_files && has_processes && tasks >= ENOUGH_PROCESSES;
}

/* In cores. */
static double read_cpu_quota(const char *folder)
{
    char *period;
    double quota = strtod(first_line(folder, "cpu.max"), &period);
    if (quota > 0)
        return quota / strtod(period, NULL);
    quota = strtod(first_line(folder, "cpu.cfs_quota_us"), NULL);
    return quota > 0 ? quota / strtod(first_line(folder, "cpu.cfs_period_us"), NULL) : 0;
}

struct ticks {
    double busy, all;
};

static struct ticks count_ticks(const cpu_set_t *cpus)
{
    enum { IDLE = 3, IOWAIT = 4, COLUMNS = 8 };
    struct ticks ticks = {0};
    FILE *file = fopen("/proc/stat", "re");
    for (char line[512], *at; file && fgets(line, sizeof line, file) && !strncmp(line, "cpu", 3);) {
        if (line[3] == ' ' || !CPU_ISSET(strtoul(line + 3, &at, 10) % CPU_SETSIZE, cpus))
            continue;
        for (int column = 0; column < COLUMNS; column++) {
            double value = strtod(at, &at);
            ticks.all += value;
            ticks.busy += column == IDLE || column == IOWAIT ? 0 : value;
        }
    }
    if (file)
        fclose(file);
    return ticks;
}

bool check_cores(const struct settings *settings, struct sbn_error *finding)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) {
        sbn_error_set(finding, SBN_OK, "cannot tell which cores this process may use: %m");
        return false;
    }
    struct ticks before = count_ticks(&cpus);
    if (before.all > 0)
        sbn_sleep((uint64_t)(fmin(0.2, settings->timeout / 4) * (double)SBN_SECOND));
    struct ticks after = count_ticks(&cpus);
    int count = CPU_COUNT(&cpus);
    double quota = cgroup_limit("cpu", read_cpu_quota), idle = count;
    sbn_error_set(finding, SBN_OK, "%d allowed", count);
    /* Some sandboxes count no ticks. */
    if (after.all > before.all) {
        idle *= 1 - (after.busy - before.busy) / (after.all - before.all);
        sbn_error_append(finding, ", %.1f idle", idle);
    }
    if (quota < count)
        sbn_error_append(finding, ", with a quota of %.1f", quota);
    bool is_enough = fmin(count, quota) >= 2 && idle >= 1;
    sbn_error_append(finding, is_enough
                                  ? "; leave one free for each group's worker"
                                  : "; exchanges are slower unless each group's worker has a "
                                    "core of its own, so ask for more cores or stop other work");
    return is_enough;
}
