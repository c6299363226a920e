#include "client/environment.h"

#include "proto/timeout.h"
#include "proto/util/atomic.h"
#include "proto/util/text.h"

#include <limits.h>
#include <locale.h>
#include <stdlib.h>

#define DEFAULT_TIMEOUT_SECONDS 1800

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

static sbn_status choose_seconds(double *seconds, bool prefers_variable)
{
    const char *text = prefers_variable || *seconds == 0 ? sbn_variable("SYNCBN_TIMEOUT") : NULL;
    if (!(*seconds >= 0))
        return client_fail(
            SBN_ERR_ARGUMENT,
            "the timeout is %g; it must be a number of seconds, or 0 for the default", *seconds);
    *seconds = text ? parse_seconds(text) : *seconds > 0 ? *seconds : DEFAULT_TIMEOUT_SECONDS;
    if (!(*seconds > 0))
        return client_fail(SBN_ERR_ARGUMENT,
                           "SYNCBN_TIMEOUT is \"%s\"; it must be a number of seconds above 0",
                           SBN_PRINTABLE(text));
    *seconds = fmin(*seconds, sbn_seconds(SBN_LONGEST_TIMEOUT));
    return SBN_OK;
}

sbn_status sbn_choose_timeout(double seconds, uint64_t *timeout_ns)
{
    sbn_status status = choose_seconds(&seconds, false);
    *timeout_ns = status ? 0 : (uint64_t)(seconds * (double)SBN_SECOND);
    return status;
}

syncbn_status syncbn_default_timeout(double *seconds)
{
    return sbn_public(seconds ? choose_seconds(seconds, true)
                              : client_fail(SBN_ERR_ARGUMENT, "the place for the timeout is NULL"));
}

static sbn_status read_integer(const char *name, int *number)
{
    const char *text = sbn_variable(name);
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
    /* Innermost launcher first: torchrun and MPI launchers often run inside a Slurm job. */
    static const struct {
        const char *rank, *size;
    } launchers[] = {
        {"RANK", "WORLD_SIZE"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
        {"PMI_RANK", "PMI_SIZE"},
        {"SLURM_PROCID", "SLURM_NTASKS"},
    };
    *id = sbn_variable("SYNCBN_GROUP");
    if (!*id)
        return client_fail(SBN_ERR_ARGUMENT,
                           "SYNCBN_GROUP is not set; launch with `syncbnctl run`, or set it to the "
                           "output of `syncbnctl new-id`");
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++) {
        if (!sbn_variable(launchers[i].rank))
            continue;
        if (!sbn_variable(launchers[i].size))
            return client_fail(SBN_ERR_ARGUMENT, "%s is set, but %s is not", launchers[i].rank,
                               launchers[i].size);
        sbn_status status = read_integer(launchers[i].rank, rank);
        return status ? status : read_integer(launchers[i].size, size);
    }
    return client_fail(SBN_ERR_ARGUMENT,
                       "this process has no rank; set RANK and WORLD_SIZE, or launch with "
                       "`syncbnctl run`, torchrun, mpirun, mpiexec or srun");
}

sbn_status sbn_choose_cpu_variant(const struct sbn_cpu_variant **chosen)
{
    static const struct sbn_cpu_variant *first;
    *chosen = sbn_load_seq_cst(&first);
    if (*chosen)
        return SBN_OK;
    const char *name = sbn_variable("SYNCBN_CPU");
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
    *chosen = variant;
    sbn_store_release(&first, variant);
    return SBN_OK;
}

sbn_status sbn_choose_cuda_exchange(bool *uses_words)
{
    const char *name = sbn_variable("SYNCBN_CUDA_EXCHANGE");
    *uses_words = name && strcmp(name, "words") == 0;
    if (name && !*uses_words && strcmp(name, "fenced") != 0)
        return client_fail(SBN_ERR_ARGUMENT,
                           "SYNCBN_CUDA_EXCHANGE is \"%s\"; it must be fenced or words",
                           SBN_PRINTABLE(name));
    return SBN_OK;
}
