/* `syncbnctl status`: the daemon's report, as JSON or for people. */
#include "daemon/common/log.h"
#include "daemon/common/wording.h"
#include "daemon/syncbnctl/commands.h"
#include "proto/endpoint.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

static json_t *fetch_report(const struct settings *settings, struct sbn_error *error)
{
    uint64_t deadline = sbn_now() + (uint64_t)(settings->timeout * (double)SBN_SECOND);
    struct sbn_endpoint daemon;
    struct sbn_message message;
    json_t *report = NULL;
    if (!sbn_endpoint_connect(&daemon, sbn_socket_path(settings->socket), deadline, error) &&
        !sbn_endpoint_send(&daemon, SBN_MESSAGE_STATUS, NULL, NULL, 0, error) &&
        !sbn_endpoint_await(&daemon, SBN_MESSAGE_REPORT, deadline, &message, error)) {
        json_error_t cause;
        report = json_loadfd(message.descriptors[0], 0, &cause);
        if (!report)
            sbn_error_set(error, SBN_ERR_PROTOCOL, "the daemon's report is not JSON: %s",
                          cause.text);
        sbn_message_close_descriptors(&message);
    }
    sbn_endpoint_close(&daemon);
    return report;
}

/* The daemon has made every text printable. */
static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static double number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static void print_wait(const json_t *wait)
{
    const json_t *ranks = json_object_get(wait, "for");
    struct rank_set awaited = {0};
    for (size_t i = 0; i < json_array_size(ranks); i++)
        rank_set_add(&awaited,
                     (int)((size_t)json_integer_value(json_array_get(ranks, i)) % SBN_MAX_RANKS));
    struct sbn_error names = {0};
    append_ranks(&names, &awaited);
    printf("  waiting %.1f s for %s", number_at(wait, "seconds"), names.text);
    if (json_object_get(wait, "layer"))
        printf(" in %s of layer \"%s\"\n", text_at(wait, "operation"), text_at(wait, "layer"));
    else
        printf(" to join\n");
}

static void print_group(const json_t *group)
{
    printf("\ngroup %s: %s, size %.0f, %.0f exchanges\n", text_at(group, "name"),
           text_at(group, "state"), number_at(group, "size"), number_at(group, "exchanges"));
    if (*text_at(group, "coordinator"))
        printf("  coordinator: %s\n", text_at(group, "coordinator"));
    if (json_is_object(json_object_get(group, "waiting")))
        print_wait(json_object_get(group, "waiting"));
    if (*text_at(group, "notice"))
        printf("  held up: %s\n", text_at(group, "notice"));
    if (*text_at(group, "failure"))
        printf("  failure: %s\n", text_at(group, "failure"));
    if (*text_at(group, "last_refusal"))
        printf("  refused: %s\n", text_at(group, "last_refusal"));

    printf("  %4s  %-7s  %8s  %8s  %-14s  %s\n", "RANK", "STATE", "PID", "UID", "MODE", "HOST");
    const json_t *ranks = json_object_get(group, "ranks");
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        if (json_object_get(rank, "pid"))
            printf("  %4zu  %-7s  %8.0f  %8.0f  %-14s  %s\n", i, text_at(rank, "state"),
                   number_at(rank, "pid"), number_at(rank, "uid"), text_at(rank, "mode"),
                   text_at(rank, "host"));
        else if (json_object_get(rank, "host"))
            printf("  %4zu  %-7s  %8s  %8s  %-14s  %s\n", i, text_at(rank, "state"), "-", "-", "-",
                   text_at(rank, "host"));
        else
            printf("  %4zu  %s\n", i, text_at(rank, "state"));
    }
}

static void print_cluster(const json_t *cluster)
{
    printf("cluster: at %s, over %s\n", text_at(cluster, "address"), text_at(cluster, "transport"));
    const json_t *groups = json_object_get(cluster, "coordinates");
    for (size_t i = 0; i < json_array_size(groups); i++) {
        const json_t *group = json_array_get(groups, i);
        const char *notice = text_at(group, "notice");
        printf("  coordinates group %s: %.0f of %.0f ranks%s%s\n", text_at(group, "name"),
               number_at(group, "joined"), number_at(group, "size"), *notice ? "; " : "", notice);
    }
}

static void print_report(const json_t *report)
{
    const json_t *groups = json_object_get(report, "groups");
    printf("syncbnd %s on %s, pid %.0f, at %s, up %.0f s\n", text_at(report, "version"),
           text_at(report, "host"), number_at(report, "pid"), text_at(report, "socket"),
           number_at(report, "uptime_seconds"));
    if (json_is_object(json_object_get(report, "cluster")))
        print_cluster(json_object_get(report, "cluster"));
    printf("groups: %zu", json_array_size(groups));
    if (number_at(report, "other_users_groups") > 0)
        printf(", and %.0f of other users", number_at(report, "other_users_groups"));
    printf("\n");
    for (size_t i = 0; i < json_array_size(groups); i++)
        print_group(json_array_get(groups, i));
}

int command_status(const struct settings *settings)
{
    struct sbn_error error;
    json_t *report = fetch_report(settings, &error);
    if (!report) {
        log_error("%s", error.text);
        return EXIT_DOWN;
    }
    if (settings->json) {
        json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
        printf("\n");
    } else {
        print_report(report);
    }
    json_decref(report);
    return EXIT_SUCCESS;
}
