/* A folder that a test fills, and then removes with all in it. */
#pragma once

#include "base/error.h"

/* `pattern` is as for mkdtemp(), and lies in `parent`. NULL on failure. */
char *temporary_make(const char *parent, const char *pattern, Error *error);

/* Frees the path too. NULL is fine. */
void temporary_remove(char *folder);
