#include "tests/support/expect.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char context[512];

void expect_context(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
}

void expect_failed(const char *file, int line, const char *format, ...)
{
    char text[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "# %s:%d: %s%s%s\n", file, line, text, *context ? "; in " : "", context);
    _exit(EXIT_FAILURE);
}

void expect_text(const char *file, int line, const char *text, const char *const *parts)
{
    for (; *parts; parts++)
        if (!strstr(text, *parts))
            expect_failed(file, line, "\"%s\" is not in: %s", *parts, text);
}

void expect_status(const char *file, int line, syncbn_status actual, syncbn_status wanted,
                   const char *const *parts)
{
    if (actual != wanted)
        expect_failed(file, line, "got \"%s\", not \"%s\": %s", syncbn_status_name(actual),
                      syncbn_status_name(wanted), actual ? syncbn_last_error() : "");
    expect_text(file, line, syncbn_last_error(), parts);
}

void expect_near(const char *file, int line, const char *what, long double actual,
                 long double wanted, long double tolerance)
{
    if (!is_near(actual, wanted, tolerance))
        expect_failed(file, line, "%s is %.17Lg, not within %Lg of %.17Lg", what, actual, tolerance,
                      wanted);
}

char *format_text(char *out, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out, size, format, arguments);
    va_end(arguments);
    return out;
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    EXPECT(memory);
    return memory;
}
