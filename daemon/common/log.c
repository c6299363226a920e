#include "daemon/common/log.h"

#include "proto/clock.h"
#include "proto/limits.h"
#include "proto/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

static enum log_level lowest;

void log_from(enum log_level level)
{
    lowest = level;
}

bool log_allows(struct log_budget *budget)
{
    enum { BURST = 20 };
    uint64_t now = sbn_now(), owed = sbn_time_left(budget->spent_until, now);
    if (owed >= BURST * SBN_SECOND)
        return false;
    budget->spent_until = now + owed + SBN_SECOND;
    return true;
}

void log_line(enum log_level level, const char *format, ...)
{
    static const char *const labels[] = {"", "warning: ", "error: "};
    if (level < lowest)
        return;
    char text[SBN_TEXT_MAX + 256], printable[sizeof text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s%s\n", program_invocation_short_name, labels[level],
            sbn_printable(printable, sizeof printable, text));
}
