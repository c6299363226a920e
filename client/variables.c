/* The one list of syncbn's environment variables, and the search for mistakes among them. */
#include "client/environment.h"
#include "proto/util/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "SYNCBN_"
enum { PREFIX_LENGTH = sizeof PREFIX - 1, LONGEST_NAME = 64 };

static const struct variable {
    const char *name;
    bool is_switch;
    const char *third_value;
} variables[] = {
    {"SYNCBN_INSTALL", .is_switch = true, .third_value = "ddp"},
    {"SYNCBN_FUSE", .is_switch = true},
    {"SYNCBN_RECOMPUTE", .is_switch = true},
    {.name = "SYNCBN_SOCKET"},
    {.name = "SYNCBN_TIMEOUT"},
    {.name = "SYNCBN_GROUP"},
    {.name = "SYNCBN_CPU"},
    {.name = "SYNCBN_CUDA_EXCHANGE"},
    {.name = "SYNCBN_LOG_LEVEL"},
    {.name = "SYNCBN_WORKER_CPUS"},
    {.name = "SYNCBN_WORKER_SANDBOX"},
    {.name = "SYNCBN_CLUSTER_ADVERTISE"},
    {.name = "SYNCBN_PORTABLE"},
    {0},
};

/* Entries that are no user's setting. */
static const char *const set_by_programs[] = {
    /* syncbnctl, for its daemon */
    "SYNCBN_KEPT_*",
    /* Kubernetes, for a Service whose name starts with "syncbn" */
    "SYNCBN_*SERVICE_@(HOST|PORT)*",
    "SYNCBN_*PORT@(=*://|_+([0-9])_)*",
    /* Environment modules and images, for any package */
    "SYNCBN_@(ROOT|HOME|DIR|PREFIX|PATH|VERSION)=*",
    NULL,
};

static bool is_set_by_a_program(const char *entry)
{
    const char *const *pattern = set_by_programs;
    while (*pattern && fnmatch(*pattern, entry, FNM_EXTMATCH) != 0)
        pattern++;
    return *pattern;
}

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* The Damerau-Levenshtein distance, in which no letter is edited twice. */
static size_t count_edits(const char *a, const char *b)
{
    size_t edits[LONGEST_NAME + 1][LONGEST_NAME + 1] = {{0}}, rows = strlen(a), columns = strlen(b);
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i > 0 && j > 0)
                best = least(least(edits[i - 1][j], edits[i][j - 1]) + 1,
                             edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = least(best, edits[i - 2][j - 2] + 1);
            edits[i][j] = best;
        }
    }
    return edits[rows][columns];
}

/* Without the prefix a name may be another program's, so it must be all but the same. */
static bool resembles(const char *name, const char *known, size_t edits)
{
    if (strncmp(name, PREFIX, PREFIX_LENGTH) != 0)
        return edits <= 1;
    name += PREFIX_LENGTH;
    known += PREFIX_LENGTH;
    return 3 * edits <= strlen(known) || strncmp(name, known, 3) == 0 || strstr(name, known) ||
           (strlen(name) > 3 && strstr(known, name));
}

static const char *find_nearest(const char *name)
{
    char capitals[LONGEST_NAME + 1] = "";
    for (size_t i = 0; name[i]; i++)
        capitals[i] = (char)toupper((unsigned char)name[i]);
    const char *nearest = NULL;
    size_t fewest = SIZE_MAX;
    for (const struct variable *known = variables; known->name; known++) {
        size_t edits = count_edits(capitals, known->name);
        if (edits < fewest && resembles(capitals, known->name, edits)) {
            nearest = known->name;
            fewest = edits;
        }
    }
    return nearest;
}

static void describe_unknown_names(struct sbn_error *warning)
{
    bool needs_list = false;
    for (char **entry = environ; entry && *entry; entry++) {
        size_t length = strcspn(*entry, "=");
        if (strlen(*entry) <= length + 1 || is_set_by_a_program(*entry))
            continue;
        char name[LONGEST_NAME + 1] = "";
        memcpy(name, *entry, least(length, LONGEST_NAME));
        const char *nearest = find_nearest(name);
        if (nearest ? strcmp(name, nearest) == 0 : strncmp(name, PREFIX, PREFIX_LENGTH) != 0)
            continue;
        sbn_error_append(warning, "%s%s is unknown and has no effect", *warning->text ? " " : "",
                         SBN_PRINTABLE(name));
        if (nearest)
            sbn_error_append(warning, "; did you mean %s?", nearest);
        else
            sbn_error_append(warning, "; unset it.");
        needs_list |= !nearest;
    }
    for (const struct variable *known = variables; needs_list && known->name; known++)
        sbn_error_append(warning, "%s%s%s", known == variables ? " The variables are " : "",
                         known->name, known[1].name ? ", " : ".");
}

/* It accepts what the PyTorch package does. */
static sbn_status check_switch(const struct variable *known)
{
    const char *value = sbn_variable(known->name), *third = known->third_value;
    char answers[128];
    snprintf(answers, sizeof answers,
             "*([[:space:]])?(1|true|yes|on|0|false|no|off|%s)*([[:space:]])", third ? third : "");
    if (value && fnmatch(answers, value, FNM_EXTMATCH | FNM_CASEFOLD) != 0)
        return client_fail(SBN_ERR_ARGUMENT, "%s is \"%s\"; it must be 1%s%s or 0", known->name,
                           SBN_PRINTABLE(value), third ? ", " : "", third ? third : "");
    return SBN_OK;
}

syncbn_status syncbn_check_variables(char *warning, size_t size)
{
    struct sbn_error unknown = {0};
    describe_unknown_names(&unknown);
    if (warning)
        snprintf(warning, size, "%s", unknown.text);
    sbn_status status = sbn_choose_timeout(0, &(uint64_t){0});
    status = status ? status : sbn_choose_cuda_exchange(&(bool){0});
    for (const struct variable *known = variables; !status && known->name; known++)
        status = known->is_switch ? check_switch(known) : SBN_OK;
    return sbn_public(status);
}
