#include "daemon/syncbnctl/job_checks.h"

#include "daemon/syncbnctl/machine_checks.h"
#include "daemon/syncbnctl/private_daemon.h"
#include "daemon/syncbnctl/query.h"
#include "proto/cuda_driver.h"

#include <fnmatch.h>
#include <syncbn/syncbn.h>

enum { CU_STUB_LIBRARY = 34, CU_NO_DEVICE = 100 };

bool check_variables(const struct settings *settings, struct sbn_error *finding)
{
    char unknown[SBN_TEXT_MAX];
    if (!library_succeeded(syncbn_check_variables(unknown, sizeof unknown), finding)) {
        sbn_error_append(finding, "%s%s", *unknown ? ". " : "", unknown);
        return false;
    }
    sbn_error_set(finding, SBN_OK, "%s", *unknown ? unknown : "no SYNCBN_ variable is unknown");
    return !*unknown;
}

bool job_needs_private_daemon(const struct settings *settings, struct sbn_error *why)
{
    struct sbn_endpoint service = {.socket = -1};
    bool needs =
        !is_socket_named(settings) &&
        sbn_endpoint_connect(&service, SBN_DEFAULT_SOCKET, command_deadline(settings), why);
    sbn_endpoint_close(&service);
    return needs;
}

/* Only the log says why a daemon did not start, and its first line has the cause. */
static bool start_private_daemon(struct private_daemon *daemon, struct sbn_error *finding)
{
    int log[2] = {-1, -1};
    if (pipe2(log, O_CLOEXEC | O_NONBLOCK) == 0)
        dup2(log[1], STDERR_FILENO);
    if (private_daemon_start(daemon))
        return true;
    char text[SBN_TEXT_MAX] = "";
    const char *cause = read(log[0], text, sizeof text - 1) > 0 ? strstr(text, "error: ") : NULL;
    cause = cause ? cause + strlen("error: ") : text;
    /* The dynamic loader's complaint comes first, and has no such label. */
    if (cause > text + strcspn(text, "\n"))
        cause = text;
    sbn_error_set(finding, SBN_ERR_DAEMON, "a private daemon did not start: %.*s",
                  (int)strcspn(cause, "\n"), cause);
    return false;
}

static bool through_daemon(check *run, const struct settings *settings, struct sbn_error *finding)
{
    static struct private_daemon daemon = NO_PRIVATE_DAEMON;
    if (!settings->is_private)
        return run(settings, finding);
    if (!start_private_daemon(&daemon, finding))
        return false;
    struct settings own = *settings;
    own.socket = daemon.socket;
    bool is_well = run(&own, finding);
    private_daemon_stop(&daemon);
    return is_well;
}

bool check_private_exchange(const struct settings *settings, struct sbn_error *finding)
{
    return through_daemon(check_exchange, settings, finding);
}

/* A job's variables do not reach a daemon that is running already. */
static void append_ignored_variables(struct sbn_error *finding)
{
    static const char *const names[] = {"SYNCBN_WORKER_CPUS", "SYNCBN_WORKER_SANDBOX",
                                        "SYNCBN_LOG_LEVEL"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (sbn_variable(names[i]))
            sbn_error_append(finding, "; it has its own settings, and ignores a job's %s",
                             names[i]);
}

static bool check_private_daemon(const struct settings *settings, struct sbn_error *finding)
{
    struct sbn_error why;
    if (!check_private_exchange(settings, finding))
        return false;
    sbn_error_set(finding, SBN_OK, "a private daemon started, and an exchange worked");
    if (daemon_is_expected(SBN_DEFAULT_SOCKET) && job_needs_private_daemon(settings, &why)) {
        sbn_error_append(finding, ", but jobs cannot use the service: %s", why.text);
        return false;
    }
    sbn_error_append(finding, "; each job will start its own, as there is no service");
    return true;
}

bool check_job_daemon(const struct settings *settings, struct sbn_error *finding)
{
    if (settings->is_private)
        return check_private_daemon(settings, finding);
    if (!check_exchange(settings, finding)) {
        if (!settings->socket && is_socket_named(settings) && finding->status == SBN_ERR_DAEMON)
            sbn_error_append(finding, "; without SYNCBN_SOCKET, a job can start its own daemon");
        return false;
    }
    struct sbn_error concern;
    bool is_well = check_daemon(settings, &concern);
    sbn_error_set(finding, SBN_OK, "an exchange worked through the %s at %s",
                  settings->socket            ? "daemon"
                  : is_socket_named(settings) ? "daemon of SYNCBN_SOCKET"
                                              : "service",
                  sbn_socket_path(settings->socket));
    if (!is_well)
        sbn_error_append(finding, ", but %s", concern.text);
    append_ignored_variables(finding);
    return is_well;
}

bool check_cpu_kernels(const struct settings *settings, struct sbn_error *finding)
{
    const char *name;
    if (!library_succeeded(syncbn_kernels(&name, NULL), finding))
        return false;
    bool is_slow = strcmp(name, "reference") == 0;
    sbn_error_set(finding, SBN_OK, "syncbn " SYNCBN_VERSION " uses its %s kernels%s%s", name,
                  sbn_variable("SYNCBN_CPU") ? ", as SYNCBN_CPU asks" : "",
                  is_slow ? "; they are only for tests, so unset it" : "");
    return !is_slow;
}

static void append_versions(struct sbn_error *finding, int built_with)
{
    int (*get_version)(int *version), driver = 0;
    const struct sbn_symbol symbols[] = {{"cuDriverGetVersion", &get_version}, {NULL, NULL}};
    if (built_with)
        sbn_error_append(finding, "; the library has CUDA %d.%d kernels", built_with / 1000,
                         built_with % 1000 / 10);
    else
        sbn_error_append(finding, "; the library has no CUDA kernels");
    if (!sbn_load_library("libcuda.so.1", symbols, &(struct sbn_error){0}) &&
        get_version(&driver) == 0 && driver)
        sbn_error_append(finding, ", and the driver serves CUDA %d.%d", driver / 1000,
                         driver % 1000 / 10);
}

/* `cause` says why the driver found none. */
static bool explain_no_gpu(const struct sbn_cuda_driver *cuda, const struct sbn_error *cause,
                           struct sbn_error *finding)
{
    int result = cuda->init ? cuda->init(0) : CU_STUB_LIBRARY;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    /* A list of GPUs starts with an index or a UUID. Anything else is how people ask for none. */
    if (visible && fnmatch("*( )@([0-9]|GPU-|MIG-)*", visible, FNM_EXTMATCH) != 0) {
        sbn_error_set(finding, SBN_OK,
                      "CUDA_VISIBLE_DEVICES is \"%s\" and leaves no GPU, which is fine for "
                      "training on the CPU",
                      visible);
        return true;
    }
    if (cause->status && result != CU_STUB_LIBRARY && result != CU_NO_DEVICE) {
        sbn_error_set(finding, SBN_ERR_CUDA,
                      "%s; see whether nvidia-smi works, and update or reload the driver",
                      cause->text);
        return false;
    }
    if (visible && result != CU_STUB_LIBRARY) {
        sbn_error_set(finding, SBN_OK,
                      "CUDA_VISIBLE_DEVICES is \"%s\", but the driver has no such GPU, so only the "
                      "CPU can be used; choose from `nvidia-smi -L`, or unset it",
                      visible);
    } else if (has_nvidia_gpu()) {
        sbn_error_set(finding, SBN_OK,
                      "this machine has an NVIDIA GPU, but only the CPU can be used (%s); install "
                      "the driver, or give the container or the job access to the GPU",
                      cause->status ? cause->text : "the driver lists none");
    } else if (find_other_accelerator()) {
        sbn_error_set(finding, SBN_OK,
                      "this machine has %s, which syncbn does not support; use PyTorch's own "
                      "SyncBatchNorm there, or train on the CPU",
                      find_other_accelerator());
    } else {
        sbn_error_set(finding, SBN_OK, "there is no GPU, which is fine for training on the CPU");
        return true;
    }
    return false;
}

bool check_gpu_kernels(const struct settings *settings, struct sbn_error *finding)
{
    struct sbn_cuda_driver cuda = {0};
    struct sbn_error cause = {0};
    int built_with = 0, count = 0;
    bool is_well = false;
    syncbn_kernels(NULL, &built_with);
    if (!sbn_cuda_driver_load(&cuda, &cause))
        sbn_cuda_driver_check(&cuda, cuda.device_count(&count), "count the GPUs", &cause);
    if (count == 0)
        is_well = explain_no_gpu(&cuda, &cause, finding);
    else if (!built_with)
        sbn_error_set(finding, SBN_ERR_CUDA,
                      "no layer can run on the %d GPU%s; install a build with CUDA, or build with "
                      "nvcc on the PATH",
                      count, count == 1 ? "" : "s");
    else if (!settings->gpu)
        sbn_error_set(finding, SBN_OK,
                      "no layer was tried on the %d GPU%s, since that needs an exchange", count,
                      count == 1 ? "" : "s");
    else
        is_well = through_daemon(check_gpus, settings, finding);
    append_versions(finding, built_with);
    return is_well;
}
