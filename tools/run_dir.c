#include "run_dir.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "bus/service.h"

enum { SOCKET_NAME_ROOM = 20 }; /* for "/NAME.sock" and the NUL */
enum { MAX_PATH_BYTES = sizeof(((struct sockaddr_un *)0)->sun_path) - SOCKET_NAME_ROOM };

static bool make_temporary(RunDir *dir, Error *error) {
    static const char name[] = "/coppice-XXXXXX";
    const char *parent = getenv("TMPDIR");
    if (!parent || !file_is_folder(parent) || strlen(parent) + strlen(name) > MAX_PATH_BYTES)
        parent = "/tmp";
    dir->path = xasprintf("%s%s", parent, name);
    dir->temporary = dir->created = mkdtemp(dir->path) != NULL;
    return dir->created || error_set(error,
                                     "can't make a folder in %s: %s; choose one with "
                                     "--run-dir",
                                     parent, strerror(errno));
}

static bool make_chosen(RunDir *dir, const char *wanted, Error *error) {
    dir->path = xstrdup(wanted);
    if (strlen(wanted) > MAX_PATH_BYTES)
        return error_set(error, "--run-dir is too long to hold sockets: %zu bytes, of at most %d",
                         strlen(wanted), MAX_PATH_BYTES);
    dir->created = !file_exists(wanted);
    return file_make_folders(wanted, 0700, error);
}

static bool is_held(const RunDir *dir, const char *lock_name) {
    int fd = openat(dir->fd, lock_name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return errno != ENOENT;
    struct flock lock = {.l_type = F_WRLCK};
    bool held = fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
    close(fd);
    return held;
}

/* Services that were started one by one hold their own locks, but not the folder's. */
static bool has_listeners(const RunDir *dir) {
    return is_held(dir, "gateway.lock") || is_held(dir, "cache.lock");
}

bool run_dir_open(RunDir *dir, const char *wanted, Error *error) {
    *dir = (RunDir){.fd = -1};
    bool ok = wanted ? make_chosen(dir, wanted, error) : make_temporary(dir, error);
    if (ok && (dir->fd = open(dir->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        ok = error_set(error, "can't open %s: %s", dir->path, strerror(errno));
    if (ok &&
        ((flock(dir->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) || has_listeners(dir)))
        ok = error_set(error, "another server is running in %s; give each its own --run-dir",
                       dir->path);
    if (!ok) {
        if (dir->fd >= 0)
            close(dir->fd);
        free(dir->path);
    }
    return ok;
}

/* Services name their files for a role, with a boot id where it has several processes. */
static bool has_service_name(const char *name) {
    static const char *const others[] = {"pools.sock", "turn.lock"};
    size_t stem = strcspn(name, "-.");
    bool known = false;
    for (Role role = _Role_MIN; role <= _Role_MAX; role++)
        known |= strncmp(name, role_name(role), stem) == 0 && !role_name(role)[stem];
    for (size_t i = 0; i < COUNT_OF(others); i++)
        known |= strcmp(name, others[i]) == 0;
    return known && (name[stem] != '-' || strspn(name + stem + 1, "0123456789abcdef") == 16);
}

static bool is_left_by_a_service(const RunDir *dir, const char *name) {
    const char *suffix = strchr(name, '.');
    struct stat status;
    if (!suffix || !has_service_name(name) ||
        fstatat(dir->fd, name, &status, AT_SYMLINK_NOFOLLOW) != 0)
        return false;
    if (strcmp(suffix, ".sock") == 0)
        return S_ISSOCK(status.st_mode);
    return strcmp(suffix, ".lock") == 0 && S_ISREG(status.st_mode) && !is_held(dir, name);
}

void run_dir_close(RunDir *dir) {
    DIR *entries = fdopendir(dir->fd);
    REQUIRE(entries);
    if (dir->temporary || !has_listeners(dir))
        for (struct dirent *entry; (entry = readdir(entries));)
            if (dir->temporary || is_left_by_a_service(dir, entry->d_name))
                unlinkat(dir->fd, entry->d_name, 0);
    if (dir->created)
        rmdir(dir->path); /* fails, rightly, if someone has put files there */
    closedir(entries);
    free(dir->path);
}
