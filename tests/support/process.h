/* Child processes. Each is killed if the test's process dies. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <sys/types.h>

/* As fork, with the signal handlers that cmocka set taken away. */
pid_t fork_child(void);

/* Sets up a barrier that lies in memory which those processes share. */
void share_barrier(pthread_barrier_t *barrier, int processes);

/* In a child of root. */
void become_user(uid_t uid);

bool has_landlock(void);

/* The exit status, or 128 and the signal's number. */
int wait_for_child(pid_t pid);

/* A path in the build that this program belongs to. It lasts until the next call but three. */
const char *built(const char *relative);

struct outcome {
    int status;
    char output[1 << 16]; /* both streams */
};

/* Starts a program with both output streams in `output`. The arguments end with NULL. */
pid_t start_program(int output, const char *const *arguments);

_Noreturn void become_program(int output, const char *const *arguments);

/* The mode is for a new file. */
void write_file(const char *path, const char *text, mode_t mode);

/* The result lasts until the next call. */
const struct outcome *run_program(const char *const *arguments);
#define RUN(...) run_program((const char *[]){__VA_ARGS__, NULL})
#define SYNCBNCTL(...) RUN(built("bin/syncbnctl"), __VA_ARGS__)

/* Stops a process, and returns once it has stopped. */
void freeze(pid_t pid);

/* Kills a process that need not be a child, and returns once it has closed its files. */
void kill_and_await(pid_t pid);

/* False for a zombie too. */
bool is_alive(pid_t pid);
bool is_asleep(pid_t pid);

/* A file under /proc/PID, until the next call. Empty if the process is gone. */
const char *read_proc(pid_t pid, const char *name);

/* The number after `key` in a file under /proc/PID. */
long proc_number(pid_t pid, const char *file, const char *key);

double cpu_seconds(pid_t pid);
void sleep_seconds(double seconds);
double now_seconds(void);

/* Polls until the condition holds, for up to 30 s. */
#define EVENTUALLY(condition)                                                                      \
    for (double give_up_at = now_seconds() + 30; !(condition); sleep_seconds(0.005))               \
        if (now_seconds() > give_up_at)                                                            \
    expect_failed(__FILE__, __LINE__, "never came true: %s", #condition)
