/* `syncbnctl doctor`, on machines that are staged in a mount namespace. */
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LANDLOCK_CREATE_RULESET = 444 };

/* A machine with no service, GPU, fabric or quota, whose /proc/stat shows no load. */
static const char bare_machine[] =
    "mount -t tmpfs none /run; mkdir /run/dev /run/lib /run/syncbn; mount --rbind /dev /run/dev;"
    "mount -t tmpfs none /dev; ln -s /run/dev/null /run/dev/urandom /dev; mount -t tmpfs none /sys;"
    "mount --bind /dev/null /proc/stat; : >/run/lib/libcuda.so.1;"
    "unset SYNCBN_SOCKET NCCL_IB_DISABLE UCX_TLS UCX_NET_DEVICES CUDA_VISIBLE_DEVICES;"
    "export LD_LIBRARY_PATH=/run/lib; ulimit -Sn 1024;"
    "put() { mkdir -p \"${1%/*}\"; echo \"$2\" >\"$1\"; };"
    "port() { put /sys/class/infiniband/$1/ports/1/state \"$2\"; };"
    "build=$1 socket=$2 self=$3 control=$1/bin/syncbnctl wrapper=; shift 3;";

#define SIMULATOR "LD_LIBRARY_PATH=$build/tests/sim;"
#define FABRIC "port mlx5_0 '4: ACTIVE'; port mlx5_1 '1: DOWN'; put /dev/infiniband/uverbs0 '';"
#define SERVICE "ln -s $socket /run/syncbn/syncbnd.sock;"
#define WITHOUT(call) TEXT("wrapper=\"$self without %d\";", call)

/* `staging` is shell commands that change the bare machine. */
static const struct outcome *run_doctor_in(const char *namespaces, const char *staging,
                                           const char *options)
{
    if (RUN("unshare", namespaces, "mount", "-t", "tmpfs", "none", "/sys")->status != 0)
        SKIP("this user may not make a mount namespace");
    char script[2048];
    format_text(script, sizeof script, "%s %s $wrapper \"$control\" doctor %s", bare_machine,
                staging, options);
    return RUN("unshare", namespaces, "bash", "-ec", script, "bash", built("."), test_daemon.socket,
               built("tests/system-doctor"));
}

static const struct outcome *run_doctor(const char *staging, const char *options)
{
    return run_doctor_in("-Urm", staging, options);
}

static json_t *report;

/* Returns the check's finding. */
static const char *diagnose(const char *staging, const char *options, const char *check,
                            const char *status)
{
    static const char *const statuses[] = {"ok", "warning", "failed"};
    const struct outcome *outcome = run_doctor(staging, TEXT("--json %s", options));
    json_decref(report);
    report = json_loads(outcome->output, 0, NULL);
    if (strcmp(json_text(report, TEXT("checks/%s/status", check)), status) != 0)
        fail_msg("%s is not %s after `%s`: %s", check, status, staging, outcome->output);
    assert_in_range(outcome->status, strcmp(status, "failed") == 0 ? 2 : strcmp(status, "ok") != 0,
                    2);
    assert_string_equal(json_text(report, "status"), statuses[outcome->status]);
    return json_text(report, TEXT("checks/%s/finding", check));
}

#define EXPECT_FINDING(staging, check, status, ...)                                                \
    EXPECT_TEXT(diagnose(staging, "--timeout 20", check, status), __VA_ARGS__)

static int allowed_cores(void)
{
    cpu_set_t cpus;
    assert_int_equal(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    return CPU_COUNT(&cpus);
}

static void a_machine_that_is_well_fits_one_screen(void **state)
{
    if (allowed_cores() < 2)
        SKIP("it needs two CPUs");
    const struct outcome *outcome = run_doctor(SIMULATOR, "--timeout 20");
    EXPECT_TEXT(outcome->output, "ok      daemon   a private daemon started", "ok      cpu ",
                "a layer ran on 8 GPUs", "no RDMA port", "seccomp", "open files 1024",
                TEXT("%d allowed", allowed_cores()), "\nThis machine will work.\n");
    assert_int_equal(outcome->status, 0);
    int lines = 0;
    for (const char *line = outcome->output; *line; line = strchr(line, '\n') + 1, lines++)
        assert_in_range(strcspn(line, "\n"), 0, 80);
    assert_in_range(lines, 9, 23);

    outcome = run_doctor("export SYNCBN_CPU=reference;", "--timeout 20");
    EXPECT_TEXT(outcome->output, "warning cpu ", "will work, but");
    assert_int_equal(outcome->status, 1);
    outcome = run_doctor("export SYNCBN_CPU=abacus;", "--timeout 20");
    EXPECT_TEXT(outcome->output, "failed  cpu ", "abacus", "portable", "will not work");
    assert_int_equal(outcome->status, 2);
}

static void it_tries_the_daemon_that_a_job_would_use(void **state)
{
    EXPECT_FINDING(SERVICE, "daemon", "ok", "the service at /run/syncbn/syncbnd.sock");
    EXPECT_FINDING(SERVICE "export SYNCBN_SOCKET=$socket SYNCBN_CPU=portable;", "daemon", "ok",
                   "SYNCBN_SOCKET", test_daemon.socket);
    assert_contains(json_text(report, "checks/cpu/finding"), "portable kernels, as SYNCBN_CPU");
    EXPECT_TEXT(diagnose("export SYNCBN_SOCKET=/run/none;", "--socket $socket", "daemon", "ok"),
                test_daemon.socket);
    EXPECT_FINDING(SIMULATOR "export SYNCBN_SOCKET=/run/none;", "daemon", "failed",
                   "cannot reach a daemon at /run/none", "without SYNCBN_SOCKET");
    assert_contains(json_text(report, "checks/gpu/finding"), "no layer was tried on the 8 GPUs");
    EXPECT_FINDING("ln -s syncbnd.sock /run/syncbn/syncbnd.sock;", "daemon", "warning",
                   "a private daemon started", "jobs cannot use the service");
}

static void a_broken_service_leaves_private_daemons(void **state)
{
    freeze(test_daemon.pid);
    EXPECT_TEXT(diagnose(SERVICE, "--timeout 2", "daemon", "warning"), "/run/syncbn/syncbnd.sock",
                "only PyTorch jobs will work");
}

static void mistakes_in_variables_are_named(void **state)
{
    EXPECT_FINDING("export SYNCBN_FUSED=1;", "settings", "warning", "SYNCBN_FUSED is unknown",
                   "did you mean SYNCBN_FUSE?");
    EXPECT_FINDING("export SYNCBN_TIMEOUT=10m SYNCBN_DEBUG=1;", "settings", "failed",
                   "SYNCBN_TIMEOUT is \"10m\"", "SYNCBN_DEBUG is unknown", "SYNCBN_LOG_LEVEL");
    EXPECT_FINDING("export SYNCBN_INSTALL=maybe;", "settings", "failed", "1, ddp or 0");
    EXPECT_FINDING("export SYNCBN_RECOMPUTE=ddp;", "settings", "failed", "be 1 or 0");
    EXPECT_FINDING("export SYNCBN_CUDA_EXCHANGE=word;", "settings", "failed", "fenced or words");
    diagnose(SERVICE "export SYNCBN_INSTALL=DDP SYNCBN_RECOMPUTE=1;", "--timeout 20", "settings",
             "ok");
    diagnose(SERVICE "export SYNCBN_INSTALL=True SYNCBN_FUSE=0 SYNCBN_WORKER_CPUS=0;",
             "--timeout 20", "settings", "ok");
    assert_contains(json_text(report, "checks/daemon/finding"),
                    "ignores a job's SYNCBN_WORKER_CPUS");
    EXPECT_FINDING("export SYNCBN_WORKER_SANDBOX=0;", "daemon", "failed", "on, log or off");
    assert_string_equal(json_text(report, "checks/sandbox/status"), "ok");
}

static void a_private_daemon_that_does_not_start_is_quoted(void **state)
{
    EXPECT_FINDING("export SYNCBN_WORKER_CPUS=some;", "daemon", "failed", "did not start",
                   "SYNCBN_WORKER_CPUS");
    EXPECT_FINDING("mount -t tmpfs none $build/libexec;", "daemon", "failed", "syncbnd-worker");
}

static void a_frozen_daemon_or_driver_holds_up_no_other_check(void **state)
{
    freeze(test_daemon.pid);
    EXPECT_TEXT(diagnose("rm /run/lib/libcuda.so.1; mkfifo /run/lib/libcuda.so.1;",
                         "--socket $socket --timeout 0.5", "daemon", "failed"),
                test_daemon.socket);
    EXPECT_TEXT(json_text(report, "checks/gpu/finding"), "not finish within 0.5 s", "nvidia-smi");
    assert_string_equal(json_text(report, "checks/gpu/status"), "failed");
    assert_non_null(json_at(report, "checks/cores"));
}

static void having_no_gpu_is_fine_and_an_unusable_one_is_not(void **state)
{
    EXPECT_FINDING("", "gpu", "ok", "there is no GPU, which is fine");
    EXPECT_FINDING(SIMULATOR "export CUDA_SIM=no-gpu CUDA_VISIBLE_DEVICES=;", "gpu", "ok",
                   "CUDA_VISIBLE_DEVICES is \"\"", "the library has CUDA");
    EXPECT_FINDING(
        "cd /sys; put bus/pci/devices/0/vendor 0x10de; put bus/pci/devices/0/class 0x030200;",
        "gpu", "warning", "has an NVIDIA GPU", "install the driver");
    EXPECT_FINDING(
        "cd /sys; put bus/pci/devices/0/vendor 0x10de; put bus/pci/devices/0/class 0x030200;"
        "export CUDA_VISIBLE_DEVICES=-1;",
        "gpu", "ok", "leaves no GPU");
    EXPECT_FINDING(SIMULATOR "export CUDA_SIM=no-gpu CUDA_VISIBLE_DEVICES=9;", "gpu", "warning",
                   "no such GPU", "nvidia-smi -L");
    EXPECT_FINDING(": >/dev/kfd;", "gpu", "warning", "AMD GPU", "PyTorch's own");
    EXPECT_FINDING("mkdir -p /sys/bus/pci/drivers/habanalabs/0000:19:00.0;", "gpu", "warning",
                   "Gaudi");
    EXPECT_FINDING(SIMULATOR "export CUDA_SIM=old-driver;", "gpu", "failed", "update",
                   "the driver serves CUDA 12.4");
    EXPECT_FINDING(SIMULATOR "export CUDA_SIM=old-gpu;", "gpu", "failed", "on GPU 0", "CUDA_ARCHS");
}

static void a_library_without_cuda_fails_beside_a_gpu(void **state)
{
    int cuda_version;
    EXPECT_OK(syncbn_kernels(NULL, &cuda_version));
    if (cuda_version)
        SKIP("it needs a build without CUDA");
    EXPECT_FINDING("ln -sf $build/tests/sim/libcuda.so.1 /run/lib;", "gpu", "failed", "8 GPUs",
                   "nvcc", "has no CUDA kernels");
}

static void trouble_with_the_fabric_is_a_warning(void **state)
{
    EXPECT_FINDING("port mlx5_0 '1: DOWN';", "fabric", "warning", "0 of 1 active",
                   "fall back to TCP");
    EXPECT_FINDING(FABRIC "rm /dev/infiniband/*; : >/run/lib/libibverbs.so.1; ulimit -l 64;"
                          "export UCX_TLS=rc;",
                   "fabric", "warning", "1 of 2 active", "install rdma-core", "uverbs", "64 KiB",
                   "ulimit -l", "fall back to TCP", "UCX_TLS=rc");
    EXPECT_FINDING(FABRIC "ulimit -l 64; export NCCL_IB_DISABLE=1;", "fabric", "ok",
                   "NCCL_IB_DISABLE is set");
    EXPECT_FINDING(FABRIC "ulimit -l 64; export UCX_TLS=tcp,self;", "fabric", "ok", "over TCP");
    EXPECT_FINDING(FABRIC SERVICE "ulimit -l 64; export NCCL_IB_DISABLE=1;", "fabric", "ok",
                   "1 of 2 active", "health --peer");
}

static void a_usable_fabric_is_blamed_for_nothing_but_the_real_limit(void **state)
{
    if (!dlopen("libibverbs.so.1", RTLD_LAZY))
        SKIP("libibverbs is not installed");
    struct rlimit locked;
    assert_int_equal(getrlimit(RLIMIT_MEMLOCK, &locked), 0);
    const char *finding = diagnose(FABRIC "ulimit -Sl hard;", "--timeout 20", "fabric",
                                   locked.rlim_max >= 64 << 20 ? "ok" : "warning");
    assert_contains(finding, "1 of 2 active");
    assert_null(strstr(finding, "verbs"));
}

/* In a user namespace the capability would not count. */
static void the_capability_to_lock_memory_lifts_the_limit(void **state)
{
    if (geteuid() != 0 ||
        RUN("unshare", "-m", "setpriv", "--inh-caps=+ipc_lock", "--ambient-caps=+ipc_lock", "true")
                ->status != 0 ||
        !strstr(RUN("cat", "/proc/self/uid_map")->output, "4294967295"))
        SKIP("it needs root, with CAP_IPC_LOCK");
    const struct outcome *outcome = run_doctor_in("-m", FABRIC "ulimit -l 64;", "--json");
    assert_contains(outcome->output, "1 of 2 active");
    assert_null(strstr(outcome->output, "can be locked"));
}

static void the_sandbox_needs_seccomp_and_not_landlock(void **state)
{
    EXPECT_FINDING(WITHOUT(LANDLOCK_CREATE_RULESET), "sandbox", "ok", "Landlock is not");
    assert_string_equal(json_text(report, "checks/daemon/status"), "ok");
    EXPECT_FINDING(WITHOUT(SYS_seccomp), "sandbox", "failed", "SYNCBN_WORKER_SANDBOX=off");
    assert_string_equal(json_text(report, "checks/daemon/status"), "failed");
    EXPECT_FINDING(TEXT("%s export SYNCBN_WORKER_SANDBOX=off;", WITHOUT(SYS_seccomp)), "sandbox",
                   "warning", "unset it");
    assert_string_equal(json_text(report, "checks/daemon/status"), "ok");
}

static void a_named_daemon_needs_no_seccomp_here(void **state)
{
    EXPECT_FINDING(TEXT("%s export SYNCBN_SOCKET=$socket;", WITHOUT(SYS_seccomp)), "sandbox", "ok",
                   "confines its own");
}

static void low_limits_are_named_with_their_options(void **state)
{
    EXPECT_FINDING("ulimit -n 100;", "limits", "warning", "open files 100 (", "ulimit -n",
                   "administrator");
    assert_null(strstr(diagnose("ulimit -Sn 100;", "--timeout 20", "limits", "warning"), "admin"));
    EXPECT_FINDING("put /sys/fs/cgroup/pids.max 200;", "limits", "warning", "tasks 200 (");
    EXPECT_FINDING("put /sys/fs/cgroup/pids.max max;", "limits", "ok", "open files");
    EXPECT_FINDING("ulimit -u 1000;", "limits", "warning", "processes 1000 (", "ulimit -u");
    EXPECT_FINDING("ulimit -f 1024;", "limits", "failed", "1024 KiB", "ulimit -f");
}

static void too_few_cores_are_a_warning(void **state)
{
    const char *pinned = TEXT("wrapper='taskset -c %d';", sched_getcpu());
    EXPECT_FINDING(pinned, "cores", "warning", "1 allowed", "core of its own");
    EXPECT_FINDING("put /sys/fs/cgroup/cpu.max '50000 100000';", "cores", "warning",
                   "quota of 0.5");
    /* Whatever else runs there, the core that spins is not idle. */
    const char *finding = diagnose(
        TEXT("umount /proc/stat; %s $wrapper timeout 20 sh -c 'while :; do :; done' &>/dev/null & "
             "trap \"kill $!\" EXIT;",
             pinned),
        "--timeout 20", "cores", "warning");
    assert_contains(finding, " idle");
    assert_true(strtod(finding + strlen("1 allowed,"), NULL) < 0.5);
}

static void a_quota_of_the_first_version_of_cgroups_is_found(void **state)
{
#ifdef __SANITIZE_ADDRESS__
    SKIP("the sanitizer needs the real /proc");
#endif
    EXPECT_FINDING("mount -t tmpfs none /proc; cpu=/sys/fs/cgroup/cpu,cpuacct/job;"
                   "put /proc/self/cgroup $'5:cpuset:/\\n4:cpu,cpuacct:/job/step';"
                   "put $cpu/cpu.cfs_quota_us 150000; put $cpu/cpu.cfs_period_us 100000;"
                   "put $cpu/step/cpu.cfs_quota_us -1; LD_LIBRARY_PATH=$build/lib;",
                   "cores", "warning", "quota of 1.5");
}

/* Runs a program as on a kernel that lacks one system call. */
static int run_without(unsigned call, char **command)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    EXPECT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                 &(struct sock_fprog){COUNT_OF(steps), steps}) == 0);
    return execv(command[0], command);
}

int main(int argc, char **argv)
{
    if (argc > 3 && strcmp(argv[1], "without") == 0)
        return run_without((unsigned)strtoul(argv[2], NULL, 10), argv + 3);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_machine_that_is_well_fits_one_screen),
        DAEMON_TEST(it_tries_the_daemon_that_a_job_would_use),
        DAEMON_TEST(a_broken_service_leaves_private_daemons),
        DAEMON_TEST(mistakes_in_variables_are_named),
        cmocka_unit_test(a_private_daemon_that_does_not_start_is_quoted),
        DAEMON_TEST(a_frozen_daemon_or_driver_holds_up_no_other_check),
        cmocka_unit_test(having_no_gpu_is_fine_and_an_unusable_one_is_not),
        cmocka_unit_test(a_library_without_cuda_fails_beside_a_gpu),
        DAEMON_TEST(trouble_with_the_fabric_is_a_warning),
        cmocka_unit_test(a_usable_fabric_is_blamed_for_nothing_but_the_real_limit),
        cmocka_unit_test(the_capability_to_lock_memory_lifts_the_limit),
        cmocka_unit_test(the_sandbox_needs_seccomp_and_not_landlock),
        DAEMON_TEST(a_named_daemon_needs_no_seccomp_here),
        cmocka_unit_test(low_limits_are_named_with_their_options),
        cmocka_unit_test(too_few_cores_are_a_warning),
        cmocka_unit_test(a_quota_of_the_first_version_of_cgroups_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
