/* inih reports neither line numbers nor empty sections, and takes an indented line as the last
 * one's continuation. So it is fed each line trimmed, and after each a marker that shows its
 * section. */
#include "daemon/syncbnd/ini_file.h"

#include <ctype.h>
#include <ini.h>
#include <stdbool.h>
#include <stdio.h>

#include <string.h>

#define MARKER "\x01"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct reading {
    FILE *file;
    char text[1 << 16];
    int line;
    bool marker_is_next, opens_section;
    ini_visitor *visit;
    void *context;
    struct sbn_error *error;
};

static char *trim(char *text)
{
    char *end = text;
    while (*end && !(strchr("#;", *end) && (end == text || isspace((unsigned char)end[-1]))))
        end++;
    *end = '\0';
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
        text[--length] = '\0';
    return text + strspn(text, " \t");
}

/* A line ends with LF, CRLF or CR. Returns its length, or -1 at the end. */
static int read_line(struct reading *reading)
{
    int length = 0, byte;
    while ((byte = getc(reading->file)) != EOF && byte != '\n' && byte != '\r')
        if (length < (int)sizeof reading->text - 1)
            reading->text[length++] = (char)byte;
    reading->text[length] = '\0';
    int next = byte == '\r' ? getc(reading->file) : '\n';
    if (next != '\n')
        ungetc(next, reading->file);
    return byte == EOF && length == 0 ? -1 : length;
}

static char *feed_line(char *out, int size, void *stream)
{
    struct reading *reading = stream;
    if (reading->error->status)
        return NULL;
    if (reading->marker_is_next) {
        reading->marker_is_next = false;
        snprintf(out, size, "%s", reading->opens_section ? MARKER "=" : "");
        return out;
    }
    int length = read_line(reading);
    if (length < 0)
        return NULL;
    bool has_mark = ++reading->line == 1 && strncmp(reading->text, BYTE_ORDER_MARK, 3) == 0;
    if (memchr(reading->text, '\0', length)) {
        sbn_error_set(reading->error, SBN_ERR_ARGUMENT, "this is not UTF-8 text; save it as that");
        return NULL;
    }
    const char *line = trim(reading->text + (has_mark ? 3 : 0));
    if (snprintf(out, size, "%s", line) >= size - 1) {
        sbn_error_set(reading->error, SBN_ERR_ARGUMENT, "the line has %zu bytes; the limit is %d",
                      strlen(line), size - 2);
        return NULL;
    }
    reading->marker_is_next = true;
    reading->opens_section = line[0] == '[' && line[strlen(line) - 1] == ']';
    if (line[0] == '[' && !reading->opens_section)
        snprintf(out, size, "[");
    return out;
}

static int take_entry(void *user, const char *section, const char *key, const char *value)
{
    struct reading *reading = user;
    char name[256], bare[256];
    size_t length = strlen(value);
    bool quoted = length >= 2 && strchr("\"'", value[0]) && value[length - 1] == value[0];
    snprintf(name, sizeof name, "%s", section);
    snprintf(bare, sizeof bare, "%.*s", (int)length - 2 * quoted, value + quoted);
    bool opens = strcmp(key, MARKER) == 0;
    return reading->visit(reading->context, reading->line, trim(name), opens ? NULL : key,
                          opens ? NULL : bare, reading->error) == SBN_OK;
}

sbn_status ini_file_blame(const char *path, int line, struct sbn_error *error)
{
    struct sbn_error cause = *error;
    return sbn_fail(error, cause.status, "%s:%d: %s", path, line, cause.text);
}

sbn_status ini_file_read(const char *path, ini_visitor *visit, void *context,
                         struct sbn_error *error)
{
    struct reading reading = {fopen(path, "re"), .visit = visit, .context = context,
                              .error = error};
    if (!reading.file)
        return sbn_fail(error, SBN_ERR_ARGUMENT, "cannot open %s: %m", path);
    error->status = SBN_OK;
    int first_bad = (ini_parse_stream(feed_line, &reading, take_entry, &reading) + 1) / 2;
    if (ferror(reading.file)) {
        sbn_error_set(error, SBN_ERR_ARGUMENT, "cannot read %s: %m", path);
    } else if (first_bad > 0 && (first_bad < reading.line || !error->status)) {
        sbn_error_set(error, SBN_ERR_ARGUMENT,
                      "this is not \"[section]\", \"key = value\" or a comment after # or ;");
        ini_file_blame(path, first_bad, error);
    } else if (error->status) {
        ini_file_blame(path, reading.line, error);
    }

    fclose(reading.file);
    return error->status;
}
