/* `syncbnctl doctor`: whether this machine will work, and what to change if not. The checks run one
 * after another, so that none adds to the load or the processes that another one counts. */
#include "daemon/syncbnctl/check_run.h"
#include "daemon/syncbnctl/job_checks.h"
#include "daemon/syncbnctl/machine_checks.h"

enum { SCREEN_WIDTH = 80 };

/* The position is the exit status. */
enum outcome { OK, WARNING, FAILED };
static const struct {
    const char *name, *summary;
} outcomes[] = {
    {"ok", "This machine will work."},
    {"warning", "This machine will work, but see the warnings above."},
    {"failed", "This machine will not work until the failures above are fixed."},
};

static enum outcome classify(const struct check_result *result)
{
    if (result->is_well)
        return result->is_skipped ? WARNING : OK;
    return result->finding.status ? FAILED : WARNING;
}

static void print_finding(const struct check_run *check_run)
{
    char text[4 * SBN_TEXT_MAX];
    char *rest = sbn_printable(text, sizeof text, check_run->result.finding.text);
    int margin = printf("%-8s%-8s", outcomes[classify(&check_run->result)].name, check_run->name);
    int column = margin;
    for (const char *word; (word = strsep(&rest, " "));) {
        if (column > margin && column + 1 + (int)strlen(word) >= SCREEN_WIDTH)
            column = printf("\n%*s", margin, "") - 1;
        column += printf(" %s", word);
    }
    printf("\n");
    fflush(stdout);
}

static void perform(struct check_run *check_run, struct settings settings)
{
    if (check_run->uses_gpus)
        settings.timeout = settings.gpu_timeout;
    check_begin(check_run, &settings);
    check_finish(check_run, &settings, command_deadline(&settings));
}

/* A PyTorch job that cannot use the service starts its own daemon. Returns whether that works. */
static bool try_without_service(struct check_run *service, struct settings settings)
{
    struct check_run own = *service;
    settings.is_private = true;
    own.run = check_private_exchange;
    perform(&own, settings);
    if (classify(&own.result) != OK)
        return false;
    service->result.finding.status = SBN_OK;
    sbn_error_append(&service->result.finding,
                     "; until the service is fixed, only PyTorch jobs will work, as they start "
                     "private daemons");
    return true;
}

int command_doctor(const struct settings *settings)
{
    static const char files[] = "see whether the machine is overloaded or a file system hangs";
    struct settings found = *settings;
    found.is_private = job_needs_private_daemon(settings, &(struct sbn_error){0});
    struct check_run runs[] = {
        {.name = "settings", .run = check_variables, .if_stuck = files},
        {.name = "daemon", .run = check_job_daemon, .if_stuck = found.is_private ? files : NULL},
        {.name = "cpu", .run = check_cpu_kernels, .if_stuck = files},
        {.name = "gpu",
         .run = check_gpu_kernels,
         .if_stuck = "see whether nvidia-smi hangs too",
         .uses_gpus = true},
        {.name = "fabric", .run = check_fabric, .if_stuck = "see whether ibv_devinfo hangs too"},
        {.name = "sandbox", .run = check_sandbox, .if_stuck = files},
        {.name = "limits", .run = check_limits, .if_stuck = files},
        {.name = "cores", .run = check_cores, .if_stuck = files},
    };
    enum outcome worst = OK;
    json_t *checks = json_object();
    for (struct check_run *check_run = runs; check_run < runs + COUNT_OF(runs); check_run++) {
        perform(check_run, found);
        if (check_run->run == check_job_daemon && classify(&check_run->result) == FAILED &&
            !found.is_private && !is_socket_named(&found))
            found.is_private = try_without_service(check_run, found);
        enum outcome outcome = classify(&check_run->result);
        worst = MAX(worst, outcome);
        /* A layer needs a daemon, whose failure is to be told only once. */
        if (check_run->run == check_job_daemon)
            found.gpu = outcome != FAILED && !check_run->result.is_skipped;
        json_t *entry = check_to_json(check_run);
        json_object_set_new(entry, "status", json_string(outcomes[outcome].name));
        json_object_set_new(checks, check_run->name, entry);
        if (!found.json)
            print_finding(check_run);
    }
    if (found.json)
        checks_print_json(outcomes[worst].name, json_incref(checks));
    else
        printf("\n%s\n", outcomes[worst].summary);
    json_decref(checks);
    return (int)worst;
}
