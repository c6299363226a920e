/* Reads an INI file with inih, as people save them, and knows the line of everything. */
#pragma once

#include "proto/status.h"

/* `key` and `value` are NULL for the line that opens a section. */
typedef sbn_status ini_visitor(void *context, int line, const char *section, const char *key,
                               const char *value, struct sbn_error *error);

/* Stops at the first failure, and puts "FILE:LINE: " before its sentence. */
sbn_status ini_file_read(const char *path, ini_visitor *visit, void *context,
                         struct sbn_error *error);

/* The same prefix, for a failure that shows later. */
sbn_status ini_file_blame(const char *path, int line, struct sbn_error *error);
