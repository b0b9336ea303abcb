#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/utf8.h"

char **names_to_array(Buffer *list) {
    size_t count = 0;
    FOR_EACH_NAME(name, list)
        count++;
    char **array = xmalloc((count + 1) * sizeof *array + list->length);
    char *name = memcpy(array + count + 1, buffer_text(list), list->length);
    for (size_t i = 0; i < count; i++, name += strlen(name) + 1)
        array[i] = name;
    array[count] = NULL;
    buffer_free(list);
    return array;
}

FilePath file_path(const char *format, ...) {
    FilePath path;
    FORMAT_INTO(path.text, format);
    return path;
}

void file_close(int *fd) {
    int cause = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = cause;
}

int64_t file_time(const struct stat *status) {
    struct timespec time = status->st_mtim;
    return time.tv_sec < 0 || time.tv_sec > UINT32_MAX ? 0
                                                       : time.tv_sec * 1000000000 + time.tv_nsec;
}

bool file_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool file_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

size_t file_mark_bytes(const char *text, size_t length) {
    return length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

typedef enum { READ_BYTES, READ_TEXT, READ_TEXT_TO_NUL } ReadMode;

/* It may stop anywhere past `most`. */
static bool read_file(const char *path, ReadMode mode, size_t most, Buffer *out, Error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(error, "can't open %s: %s", path, strerror(errno));
    char block[1 << 16];
    size_t count = fread(block, 1, sizeof block, file);
    size_t mark = mode == READ_BYTES ? 0 : file_mark_bytes(block, count);
    buffer_add(out, block + mark, count - mark);
    while (out->length < most && !(mode == READ_TEXT_TO_NUL && memchr(block, '\0', count)) &&
           (count = fread(block, 1, sizeof block, file)) > 0)
        buffer_add(out, block, count);
    bool ok = !ferror(file) || error_set(error, "can't read %s: %s", path, strerror(errno));
    fclose(file);
    return ok;
}

bool file_read_text(const char *path, Buffer *out, Error *error) {
    return read_file(path, READ_TEXT, SIZE_MAX, out, error);
}

bool file_read_start(const char *path, size_t most, Buffer *out, Error *error) {
    most += out->length;
    bool ok = read_file(path, READ_BYTES, most, out, error);
    buffer_truncate(out, MIN(out->length, most));
    return ok;
}

bool file_read_utf8(const char *path, Buffer *out, Error *error) {
    if (!read_file(path, READ_TEXT_TO_NUL, SIZE_MAX, out, error))
        return false;
    const char *text = buffer_text(out);
    size_t valid = utf8_valid_length(text, strlen(text)), line = 1;
    if (valid == out->length)
        return true;
    for (size_t i = 0; i < valid; i++)
        line += text[i] == '\n';
    return error_set(error, "%s is not UTF-8 text; save it as UTF-8 (see line %zu)", path, line);
}

char *file_read_line(const char *path, char *line, int size) {
    FILE *file = fopen(path, "re");
    line[file && fgets(line, size, file) ? strcspn(line, "\n") : 0] = '\0';
    if (file)
        fclose(file);
    return line;
}

bool file_write_in(const char *folder, const char *name, const void *data, size_t bytes,
                   Error *error) {
    FILE *file = fopen(file_path("%s/%s", folder, name).text, "wbe");
    bool ok = file && fwrite(data, 1, bytes, file) == bytes;
    return (file && fclose(file) == 0 && ok) ||
           error_set(error, "can't write %s/%s: %s", folder, name, strerror(errno));
}

bool file_make_folders(const char *path, unsigned mode, Error *error) {
    AUTO_FREE char *partial = xasprintf("%s/", path);
    for (char *slash = strchr(partial + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(partial, mode) != 0 && !file_is_folder(partial))
            return error_set(error, "can't make the folder %s: %s", partial, strerror(errno));
        *slash = '/';
    }
    return true;
}

static int is_own_entry(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static bool list_at(int parent, const char *path, Buffer *names) {
    struct dirent **entries = NULL;
    int count = scandirat(parent, path, &entries, is_own_entry, alphasort);
    for (int i = 0; i < count; i++) {
        names_add(names, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return count >= 0;
}

bool file_list_folder(const char *path, Buffer *names) {
    return list_at(AT_FDCWD, path, names);
}

bool file_list_open_folder(int folder, Buffer *names) {
    return list_at(folder, ".", names);
}

Buffer file_glob(const char *folder, const char *pattern) {
    Buffer names = {0}, paths = {0};
    file_list_folder(folder, &names);
    FOR_EACH_NAME(name, &names)
        if (fnmatch(pattern, name, FNM_PERIOD) == 0)
            names_add(&paths, file_path("%s/%s", folder, name).text);
    buffer_free(&names);
    return paths;
}

FilePath file_beside_program(const char *relative) {
    char program[PATH_MAX] = "";
    REQUIRE(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    return file_path("%.*s/%s", (int)(strrchr(program, '/') - program), program, relative);
}

void *file_map_shared(const char *path, size_t bytes, int *fd) {
    void *memory = MAP_FAILED;
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (*fd >= 0 && (errno = posix_fallocate(*fd, 0, (off_t)bytes)) == 0)
        memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (memory != MAP_FAILED)
        return memory;
    file_close(fd);
    return NULL;
}
