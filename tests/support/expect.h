/* Checks for a rank's process, where cmocka's cannot work. A failed one ends the process. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <syncbn/syncbn.h>

__attribute__((format(printf, 3, 4))) _Noreturn void expect_failed(const char *file, int line,
                                                                   const char *format, ...);

/* Printed with a failure, such as the seed of a random case. */
__attribute__((format(printf, 1, 2))) void expect_context(const char *format, ...);

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : expect_failed(__FILE__, __LINE__, "expected %s", #condition))

#define EXPECT_OK(call) expect_status(__FILE__, __LINE__, call, SYNCBN_OK, (const char *[]){NULL})

/* The call fails with `status`, and its sentence holds each of the given texts. They are made after
 * the call, since they may name what did not exist before it. */
#define EXPECT_ERROR(call, status, ...)                                                            \
    do {                                                                                           \
        syncbn_status actual_status = (call);                                                      \
        expect_status(__FILE__, __LINE__, actual_status, status,                                   \
                      (const char *[]){__VA_ARGS__, NULL});                                        \
    } while (0)

#define EXPECT_TEXT(text, ...)                                                                     \
    expect_text(__FILE__, __LINE__, text, (const char *[]){__VA_ARGS__, NULL})

#define EXPECT_NEAR(actual, wanted, tolerance)                                                     \
    expect_near(__FILE__, __LINE__, #actual, actual, wanted, tolerance)

void expect_status(const char *file, int line, syncbn_status actual, syncbn_status wanted,
                   const char *const *parts);
void expect_text(const char *file, int line, const char *text, const char *const *parts);
void expect_near(const char *file, int line, const char *what, long double actual,
                 long double wanted, long double tolerance);

/* False for any NaN. */
static inline bool is_near(long double actual, long double wanted, long double tolerance)
{
    return fabsl(actual - wanted) <= tolerance;
}

/* Formats into a buffer that lasts to the end of the enclosing block. */
#define TEXT(...) format_text((char[512]){0}, 512, __VA_ARGS__)
__attribute__((format(printf, 3, 4))) char *format_text(char *out, size_t size, const char *format,
                                                        ...);

/* Zeroed, and never NULL. */
void *allocate(size_t count, size_t size);

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
