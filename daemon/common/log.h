/* One line for each event, on standard error. Lines are made printable, whatever they quote. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum log_level { LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR };

/* Drops the lines below `level`. If standard error is the journal, lines get its priorities. */
void log_begin(enum log_level level);

__attribute__((format(printf, 2, 3))) void log_line(enum log_level level, const char *format, ...);

/* For lines that a stranger can cause at will. Start it from zeros. */
struct log_budget {
    uint64_t spent_until;
};

/* True for a burst of 20, and then once a second. */
bool log_allows(struct log_budget *budget);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)
