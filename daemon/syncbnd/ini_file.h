/* Reads an INI file as people save them, and knows the line of everything. The portable wheel is
 * built from conda-forge, which has neither inih nor iniparser, so this is no library's. */
#pragma once

#include "daemon/common/common.h"

struct ini_entry {
    int line;
    bool opens_section;                /* and has no key */
    const char *section, *key, *value; /* these last until the file has been read */
};

typedef sbn_status ini_visitor(void *context, const struct ini_entry *entry,
                               struct sbn_error *error);

/* Stops at the first failure, and puts "FILE:LINE: " before its sentence. */
sbn_status ini_file_read(const char *path, ini_visitor *visit, void *context,
                         struct sbn_error *error);

/* The same prefix, for a failure that shows later. */
sbn_status ini_file_blame(const char *path, int line, struct sbn_error *error);
