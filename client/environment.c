#include "client/environment.h"

#include "proto/atomic.h"
#include "proto/clock.h"
#include "proto/text.h"

#include <limits.h>
#include <locale.h>
#include <stdlib.h>

#define DEFAULT_TIMEOUT_SECONDS 1800

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool only_spaces(const char *text)
{
    return text[strspn(text, " \t\r\n")] == '\0';
}

/* In the C locale, since the application's may write a half as "0,5". NaN if it is no number. */
static double parse_seconds(const char *text)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return NAN;
    char *end;
    double seconds = strtod_l(text, &end, plain);
    freelocale(plain);
    return end != text && only_spaces(end) ? seconds : NAN;
}

sbn_status sbn_choose_timeout(double seconds, uint64_t *timeout_ns)
{
    if (!(seconds >= 0))
        return client_fail(
            SBN_ERR_ARGUMENT,
            "the timeout is %g; it must be a number of seconds, or 0 for the default", seconds);
    if (seconds == 0) {
        const char *text = variable("SYNCBN_TIMEOUT");
        seconds = text ? parse_seconds(text) : DEFAULT_TIMEOUT_SECONDS;
        if (!(seconds > 0))
            return client_fail(SBN_ERR_ARGUMENT,
                               "SYNCBN_TIMEOUT is \"%s\"; it must be a number of seconds above 0",
                               SBN_PRINTABLE(text));
    }
    *timeout_ns = (uint64_t)fmin(seconds * (double)SBN_SECOND, (double)SBN_LONGEST_TIMEOUT);
    return SBN_OK;
}

static sbn_status read_integer(const char *name, int *number)
{
    const char *text = variable(name);
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || !only_spaces(end) || value < 0 || value > INT_MAX)
        return client_fail(SBN_ERR_ARGUMENT, "%s is \"%s\"; it must be a whole number from 0 to %d",
                           name, SBN_PRINTABLE(text), INT_MAX);
    *number = (int)value;
    return SBN_OK;
}

sbn_status sbn_launch_settings(const char **id, int *rank, int *size)
{
    /* Innermost launcher first: torchrun and mpirun often run inside a Slurm job. */
    static const struct {
        const char *rank, *size;
    } launchers[] = {
        {"RANK", "WORLD_SIZE"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
        {"SLURM_PROCID", "SLURM_NTASKS"},
    };
    *id = variable("SYNCBN_GROUP");
    if (!*id)
        return client_fail(SBN_ERR_ARGUMENT,
                           "SYNCBN_GROUP is not set; launch with `syncbnctl run`, or set it to the "
                           "output of `syncbnctl new-id`");
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++) {
        if (!variable(launchers[i].rank))
            continue;
        if (!variable(launchers[i].size))
            return client_fail(SBN_ERR_ARGUMENT, "%s is set, but %s is not", launchers[i].rank,
                               launchers[i].size);
        sbn_status status = read_integer(launchers[i].rank, rank);
        return status ? status : read_integer(launchers[i].size, size);
    }
    return client_fail(SBN_ERR_ARGUMENT,
                       "this process has no rank; set RANK and WORLD_SIZE, or launch with "
                       "`syncbnctl run`, torchrun, mpirun or srun");
}

sbn_status sbn_choose_cpu_kernels(const struct sbn_cpu_kernels **kernels)
{
    static const struct sbn_cpu_kernels *chosen;
    *kernels = sbn_load(&chosen);
    if (*kernels)
        return SBN_OK;
    const char *name = variable("SYNCBN_CPU");
    const struct sbn_cpu_variant *variant = sbn_cpu_variant(name);
    if (!variant) {
        sbn_error_set(
            sbn_thread_error(), SBN_ERR_ARGUMENT,
            "SYNCBN_CPU is \"%s\"; on this processor it must be one of:", SBN_PRINTABLE(name));
        for (variant = sbn_cpu_variants; variant->name; variant++)
            if (variant->runs_here())
                sbn_error_append(sbn_thread_error(), " %s", variant->name);
        return SBN_ERR_ARGUMENT;
    }
    *kernels = variant->kernels;
    sbn_store(&chosen, variant->kernels);
    return SBN_OK;
}
