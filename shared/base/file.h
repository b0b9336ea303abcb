/* Whole files and folders. Errors name the path. */
#pragma once

#include <linux/limits.h>
#include <string.h>
#include <sys/stat.h>

#include "base/buffer.h"

/* A list of names is a Buffer in which a NUL follows each. */
#define FOR_EACH_NAME(name, list)                                                                  \
    for (const char *name = buffer_text(list); name < buffer_text(list) + (list)->length;          \
         name += strlen(name) + 1)

static inline void names_add(Buffer *list, const char *name) {
    buffer_add(list, name, strlen(name) + 1);
}

/* The list as an array that ends with NULL. It takes the list over, and one free() releases all. */
char **names_to_array(Buffer *list);

/* A path that needs no freeing. One that is too long is cut to what the kernel still refuses. */
typedef struct {
    char text[PATH_MAX + 1];
} FilePath;

FilePath file_path(const char *format, ...) PRINTF_LIKE(1, 2);

/* Closes the descriptor unless it is -1, and sets it to that. It leaves errno as it is. */
void file_close(int *fd);

/* When it was last changed, in nanoseconds since 1970. A time that is out of range is 0. */
int64_t file_time(const struct stat *status);

bool file_exists(const char *path);
bool file_is_folder(const char *path);

/* The length of the UTF-8 byte-order mark that starts the text, or 0. */
size_t file_mark_bytes(const char *text, size_t length);

/* Appends the file's bytes to `out`, less a leading UTF-8 byte-order mark. */
bool file_read_text(const char *path, Buffer *out, Error *error);

/* The same into an empty buffer, for a file that a person may have saved: one in another encoding
 * is refused. */
bool file_read_utf8(const char *path, Buffer *out, Error *error);

/* Appends the file's bytes as they are, but no more than `most`. */
bool file_read_start(const char *path, size_t most, Buffer *out, Error *error);

/* The first line, as of a file in /proc or /sys, without its end. Empty if it can't be read. */
char *file_read_line(const char *path, char *line, int size);

/* Makes or replaces the file of that name in `folder`. */
bool file_write_in(const char *folder, const char *name, const void *data, size_t bytes,
                   Error *error);

/* Makes `path` and its missing parents, with `mode`. */
bool file_make_folders(const char *path, unsigned mode, Error *error);

/* Append the names of a folder's entries, in order, without "." and "..". False, with errno set and
 * nothing added, if it can't be read. */
bool file_list_folder(const char *path, Buffer *names);
bool file_list_open_folder(int folder, Buffer *names);

/* The paths of a folder's entries that match a shell pattern, as a list of names, in order. */
Buffer file_glob(const char *folder, const char *pattern);

/* What matches a 64-bit number that was written as %016x. */
#define GLOB_HEX4 "[0-9a-f][0-9a-f][0-9a-f][0-9a-f]"
#define GLOB_HEX16 GLOB_HEX4 GLOB_HEX4 GLOB_HEX4 GLOB_HEX4

/* `relative`, taken from the folder of the running program. */
FilePath file_beside_program(const char *relative);

/* Maps the start of a private file that processes share, which is made if need be. NULL, with errno
 * set and *fd at -1, if that fails. */
void *file_map_shared(const char *path, size_t bytes, int *fd);
