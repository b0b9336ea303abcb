/* Whole files and folders. Errors name the path. */
#pragma once

#include <string.h>

#include "base/buffer.h"

/* A list of names is a Buffer in which a NUL follows each. */
#define FOR_EACH_NAME(name, list)                                                                  \
    for (const char *name = buffer_text(list); name < buffer_text(list) + (list)->length;          \
         name += strlen(name) + 1)

static inline void names_add(Buffer *list, const char *name) {
    buffer_add(list, name, strlen(name) + 1);
}

bool file_exists(const char *path);
bool file_is_folder(const char *path);

/* The length of the UTF-8 byte-order mark that starts the text, or 0. */
size_t file_mark_bytes(const char *text, size_t length);

/* Appends the file's bytes to `out`, less a leading UTF-8 byte-order mark. */
bool file_read_text(const char *path, Buffer *out, Error *error);

/* The same into an empty buffer, for a file that a person may have saved: one in another encoding
 * is refused. */
bool file_read_utf8(const char *path, Buffer *out, Error *error);

/* Makes or replaces the file of that name in `folder`. */
bool file_write_in(const char *folder, const char *name, const void *data, size_t bytes,
                   Error *error);

/* Makes `path` and its missing parents, with `mode`. */
bool file_make_folders(const char *path, unsigned mode, Error *error);

/* Append the names of a folder's entries, in order, without "." and "..". False, with errno set and
 * nothing added, if it can't be read. */
bool file_list_folder(const char *path, Buffer *names);
bool file_list_open_folder(int folder, Buffer *names);

/* `relative`, taken from the folder of the running program. The caller frees it. */
char *file_beside_program(const char *relative);
