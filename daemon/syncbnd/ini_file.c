#include "daemon/syncbnd/ini_file.h"

#include <ctype.h>

/* Cuts off a comment, and the spaces at both ends. */
static char *trim(char *text)
{
    char *end = text;
    while (*end && !(strchr("#;", *end) && (end == text || isspace((unsigned char)end[-1]))))
        end++;
    while (end > text && isspace((unsigned char)end[-1]))
        end--;
    *end = '\0';
    return text + strspn(text, " \t\f\v");
}

static sbn_status parse_line(char *line, struct ini_entry *entry, struct sbn_error *error)
{
    int length = (int)strlen(line);
    char *value = strpbrk(line, "=:");
    entry->opens_section = line[0] == '[';
    if (entry->opens_section ? line[length - 1] != ']' : !value)
        return sbn_fail(error, SBN_ERR_ARGUMENT,
                        "this is not \"[section]\", \"key = value\" or a comment after # or ;");
    if (entry->opens_section) {
        entry->section = trim(strsep(&line, "]") + 1);
        entry->key = "";
        return SBN_OK;
    }
    *value++ = '\0';
    value += strspn(value, " \t\f\v");
    length = (int)strlen(value);
    int quotes = length >= 2 && strchr("\"'", value[0]) && value[length - 1] == value[0];
    value[length - quotes] = '\0';
    entry->key = trim(line);
    entry->value = value + quotes;
    return SBN_OK;
}

sbn_status ini_file_blame(const char *path, int line, struct sbn_error *error)
{
    struct sbn_error cause = *error;
    return sbn_fail(error, cause.status, "%s:%d: %s", path, line, cause.text);
}

sbn_status ini_file_read(const char *path, ini_visitor *visit, void *context,
                         struct sbn_error *error)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return sbn_fail(error, SBN_ERR_ARGUMENT, "cannot open %s: %m", path);
    char *text = NULL;
    ssize_t size = getdelim(&text, &(size_t){0}, '\0', file);
    sbn_status status =
        ferror(file) ? sbn_fail(error, SBN_ERR_ARGUMENT, "cannot read %s: %m", path) : SBN_OK;
    fclose(file);
    bool has_nul = size > 0 && text[size - 1] == '\0';
    char *rest = size <= 0 ? NULL : strncmp(text, "\xef\xbb\xbf", 3) == 0 ? text + 3 : text;
    for (struct ini_entry entry = {1, false, "", "", ""}; rest && !status; entry.line++) {
        bool ends_in_crlf = strncmp(rest + strcspn(rest, "\r\n"), "\r\n", 2) == 0;
        char *line = trim(strsep(&rest, "\r\n"));
        if (!rest && has_nul)
            status = sbn_fail(error, SBN_ERR_ARGUMENT, "this is not UTF-8 text; save it as that");
        if (status || (*line && (parse_line(line, &entry, error) || visit(context, &entry, error))))
            status = ini_file_blame(path, entry.line, error);
        rest = rest && ends_in_crlf ? rest + 1 : rest;
    }
    free(text);
    return status;
}
