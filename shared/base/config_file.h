/* The file of --config: a line `name = value` for each option. */
#pragma once

#include "base/error.h"

/* Texts last as long as the process. */
typedef struct {
    const char *name; /* as a flag's, without the dashes, however the file spelled it */
    const char *value;
    int line;
} ConfigEntry;

enum { MAX_CONFIG_ENTRIES = 256 };

typedef struct {
    const char *path;
    ConfigEntry entries[MAX_CONFIG_ENTRIES];
    int count;
} ConfigFile;

/* Knows no options. An error names the file and the line, and never quotes it: it may hold a key.
 */
bool config_file_read(ConfigFile *file, const char *path, Error *error);
