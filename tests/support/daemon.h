/* A real syncbnd on a socket of its own, which SYNCBN_SOCKET names while it runs. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

struct test_daemon {
    pid_t pid; /* 0 once stopped */
    char directory[64];
    char socket[108];
    int log;
    const char *program;                         /* NULL for this build's */
    char config[108];                            /* empty for none */
    void (*prepare)(const struct test_daemon *); /* if not NULL, runs in its process before it */
};

/* For any daemon. The calls further down are these, for `test_daemon`. */
void daemon_set_up(struct test_daemon *daemon);
void daemon_launch(struct test_daemon *daemon);
int daemon_end(struct test_daemon *daemon, int signal);
bool daemon_tear_down(struct test_daemon *daemon);
const char *daemon_log_of(const struct test_daemon *daemon);
json_t *daemon_status_of(const struct test_daemon *daemon);

/* Gives it a configuration file, for its next launch. */
void daemon_configure(struct test_daemon *daemon, const char *text);

extern struct test_daemon test_daemon;

/* cmocka's set-up and tear-down. The latter fails unless the daemon stops cleanly. */
int daemon_start(void **state);
int daemon_finish(void **state);
#define DAEMON_TEST(test) cmocka_unit_test_setup_teardown(test, daemon_start, daemon_finish)

/* Sends the signal and returns the exit status. */
int daemon_stop(int signal);
void daemon_restart(void);

/* Each of these lasts until its next call. */
const char *daemon_log(void);
json_t *daemon_status(void);

/* The first group in a fresh status, or NULL. */
json_t *daemon_group(void);

/* Values by a path such as "ranks/1/state". A missing one is "" or -1. */
json_t *json_at(json_t *root, const char *path);
const char *json_text(json_t *root, const char *path);
long json_number(json_t *root, const char *path);

const char *host_name(void);
