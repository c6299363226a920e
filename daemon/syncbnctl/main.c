/* syncbnctl: launches jobs and probes the daemon. */
#include "daemon/common/key_file.h"
#include "daemon/common/log.h"
#include "daemon/syncbnctl/commands.h"
#include "proto/limits.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <syncbn/syncbn.h>

static const char usage[] =
    "Usage: syncbnctl COMMAND [OPTION]...\n"
    "\n"
    "  run -n N -- CMD [ARG]...  start N ranks of CMD, and a private daemon if none is running\n"
    "  new-id                    print a new group id, for SYNCBN_GROUP\n"
    "  keygen FILE               make a cluster key\n"
    "  health                    do a real exchange; exit with 0 if it works, and 2 if not\n"
    "  status [--json]           show the groups, and who waits for whom\n"
    "\n"
    "  --socket PATH      the daemon's socket, in place of SYNCBN_SOCKET or the default\n"
    "  --timeout SECONDS  how long health and status wait for the daemon (default 5)\n"
    "  --coordinator HOST:PORT\n"
    "                     the daemon that new-id names, in place of this node's\n"
    "  --version\n"
    "  --help\n";

static const struct command {
    const char *name;
    const char *options; /* the letters of those that it takes */
    int (*run)(const struct settings *settings);
    int most_arguments;
} commands[] = {
    {"run", "sn", command_run, INT_MAX},  {"new-id", "sc", command_new_id, 0},
    {"keygen", "", command_keygen, 1},    {"health", "st", command_health, 0},
    {"status", "stj", command_status, 0},
};

int command_new_id(const struct settings *settings)
{
    char id[SYNCBN_ID_MAX];
    if (settings->socket)
        setenv("SYNCBN_SOCKET", settings->socket, 1);
    if (settings->coordinator ? syncbn_new_id_at(id, settings->coordinator) : syncbn_new_id(id)) {
        log_error("%s", syncbn_last_error());
        return EXIT_FAILURE;
    }
    puts(id);
    return EXIT_SUCCESS;
}

int command_keygen(const struct settings *settings)
{
    struct sbn_error error;
    if (!settings->command[0]) {
        log_error("keygen needs the file to create: syncbnctl keygen FILE");
        return EXIT_USAGE;
    }
    if (key_file_create(settings->command[0], &error)) {
        log_error("%s", error.text);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

static bool take_option(struct settings *settings, int option, const char *value)
{
    enum { LONGEST_TIMEOUT = 86400 };
    char *end = NULL;
    if (option == 's') {
        settings->socket = value;
    } else if (option == 'c') {
        settings->coordinator = value;
    } else if (option == 'j') {
        settings->json = true;
    } else if (option == 't') {
        settings->timeout = strtod(value, &end);
        if (*end || !(settings->timeout > 0 && settings->timeout <= LONGEST_TIMEOUT)) {
            log_error("--timeout is \"%s\"; it must be a number of seconds above 0, up to %d",
                      value, LONGEST_TIMEOUT);
            return false;
        }
    } else {
        long ranks = strtol(value, &end, 10);
        if (*end || ranks < 1 || ranks > SBN_MAX_NODE_RANKS) {
            log_error("-n is \"%s\"; it must be from 1 to %d", value, SBN_MAX_NODE_RANKS);
            return false;
        }
        settings->ranks = (int)ranks;
    }
    return true;
}

/* Options may come before or after the command's name. What follows `run`'s options is the job's.
 */
static int parse_and_run(int argc, char **argv)
{
    static const struct option options[] = {
        {"socket", required_argument, NULL, 's'}, {"timeout", required_argument, NULL, 't'},
        {"ranks", required_argument, NULL, 'n'},  {"coordinator", required_argument, NULL, 'c'},
        {"json", no_argument, NULL, 'j'},         {"version", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},         {0}};
    struct settings settings = {.timeout = 5};
    bool given[128] = {false};
    const char *name = NULL;
    for (;;) {
        int option = getopt_long(argc, argv, "+n:h", options, NULL);
        if (option == -1 && (name || optind == argc))
            break;
        if (option == -1) {
            /* Start again after the name, which takes the place of the program's. */
            name = argv[optind];
            argv[optind] = argv[0];
            argc -= optind;
            argv += optind;
            optind = 0;
        } else if (option == 'v' || option == 'h') {
            fputs(option == 'v' ? "syncbnctl " SYNCBN_VERSION "\n" : usage, stdout);
            return EXIT_SUCCESS;
        } else if (option == '?' || !take_option(&settings, option, optarg)) {
            return EXIT_USAGE;
        } else {
            given[option] = true;
        }
    }
    settings.command = argv + optind;

    for (size_t i = 0; name && i < sizeof commands / sizeof *commands; i++) {
        if (strcmp(name, commands[i].name) != 0)
            continue;
        for (const struct option *option = options; option->name; option++) {
            if (given[option->val] && !strchr(commands[i].options, option->val)) {
                log_error("%s does not take --%s", name, option->name);
                return EXIT_USAGE;
            }
        }
        if (argc - optind > commands[i].most_arguments) {
            log_error("unexpected argument \"%s\"", argv[optind + commands[i].most_arguments]);
            return EXIT_USAGE;
        }
        return commands[i].run(&settings);
    }
    if (name)
        log_error("there is no command \"%s\"", name);
    fputs(usage, stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    int status = parse_and_run(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        log_error("cannot write the output: %m");
        return status ? status : EXIT_FAILURE;
    }
    return status;
}
