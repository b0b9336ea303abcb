#include "run_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/arguments.h"
#include "base/memory.h"
#include "base/profile.h"
#include "base/random.h"
#include "service/service.h"

enum { SOCKET_NAME_ROOM = 20 }; /* for "/m0/NAME.sock" and the NUL */
enum { MAX_PATH_BYTES = sizeof(((struct sockaddr_un *)0)->sun_path) - SOCKET_NAME_ROOM };

enum { JANITOR_POLL_MS = 20, JANITOR_POLLS = 500 };

#define URL_FILE "serve.url"
enum { MAX_URL_BYTES = 512 };

#define TEMPORARY_PREFIX "coppice-"
static const char temporary_name[] = "/" TEMPORARY_PREFIX "XXXXXX";

static const char *temporary_parent(void) {
    const char *parent = getenv("TMPDIR");
    bool fits = parent && strlen(parent) + strlen(temporary_name) <= MAX_PATH_BYTES;
    return fits && file_is_folder(parent) ? parent : "/tmp";
}

static bool make_temporary(RunDir *dir, Error *error) {
    const char *parent = temporary_parent();
    dir->path = xasprintf("%s%s", parent, temporary_name);
    dir->temporary = dir->created = mkdtemp(dir->path) != NULL;
    return dir->created ||
           error_set(error, "can't make a folder in %s: %s; choose one with --run-dir", parent,
                     strerror(errno));
}

static bool make_chosen(RunDir *dir, const char *wanted, Error *error) {
    dir->path = xstrdup(wanted);
    if (strlen(wanted) > MAX_PATH_BYTES)
        return error_set(error, "--run-dir is too long to hold sockets: %zu bytes, of at most %d",
                         strlen(wanted), MAX_PATH_BYTES);
    dir->created = !file_exists(wanted);
    return file_make_folders(wanted, 0700, error);
}

/* Services that were started one by one hold their own locks, but not the folder's. */
static bool has_listeners(const RunDir *dir) {
    bool has = locks_has_single(dir->path, ROLE_GATEWAY) || locks_has_single(dir->path, ROLE_CACHE);
    for (int i = 0; i < MAX_MODELS; i++) {
        FilePath folder = model_run_dir(dir->path, i);
        has |= file_is_folder(folder.text) && locks_has_single(folder.text, ROLE_CACHE);
    }
    return has;
}

bool run_dir_has_services(const char *path) {
    int count;
    free(locks_list_all(path, &count));
    return count > 0;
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
        file_close(&dir->fd);
        free(dir->path);
        return false;
    }
    unlinkat(dir->fd, CHOICE_FILE, 0); /* a new server chooses afresh */
    unlinkat(dir->fd, SHARES_FILE, 0);
    return true;
}

/* Services name their files for a role, with a boot id where it has several processes. */
#define STEMS "@(gateway|tokenizer|cache|prefill|decode)?(-" GLOB_HEX16 ")"

static bool is_left_by_a_service(const char *path) {
    static const struct {
        const char *pattern;
        mode_t type;
    } files[] = {
        {"@(" STEMS "|pools|serve).sock", S_IFSOCK},
        {"@(" STEMS "|turn).lock", S_IFREG},
        {"@(" PROFILE_SPANS_GLOB "|" PROFILE_SWITCH_FILE "|" CHOICE_FILE ")", S_IFREG},
        {"@(" SHARES_FILE "|" RESIDENCY_FILE "|" URL_FILE ")", S_IFREG},
    };
    struct stat status;
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (fnmatch(files[i].pattern, basename(path), FNM_EXTMATCH) == 0)
            return lstat(path, &status) == 0 && (status.st_mode & S_IFMT) == files[i].type &&
                   (S_ISSOCK(status.st_mode) || !locks_is_held(path));
    return false;
}

static void clear_out_model(const RunDir *dir, int model) {
    FilePath folder = model_run_dir(dir->path, model);
    AUTO(buffer_free) Buffer paths = file_glob(folder.text, "*");
    FOR_EACH_NAME(path, &paths)
        if (dir->temporary || is_left_by_a_service(path))
            unlink(path);
    rmdir(folder.text);
}

static void clear_out(const RunDir *dir) {
    Buffer names = {0};
    if (dir->temporary || !has_listeners(dir)) {
        for (int i = 0; i < dir->models; i++)
            clear_out_model(dir, i);
        file_list_open_folder(dir->fd, &names);
    }
    FOR_EACH_NAME(name, &names)
        if (dir->temporary || is_left_by_a_service(file_path("%s/%s", dir->path, name).text))
            unlinkat(dir->fd, name, 0);
    buffer_free(&names);
    if (dir->created)
        rmdir(dir->path); /* fails, rightly, if someone has put files there */
}

/* It keeps nothing open that anybody could be waiting on, and is in no group that they signal. */
static void be_janitor(RunDir *dir, int lifeline) {
    setsid();
    prctl(PR_SET_NAME, "coppice-janitor");
    dup2(lifeline, STDIN_FILENO);
    closefrom(STDIN_FILENO + 1);
    while (read(STDIN_FILENO, &(char){0}, 1) < 0 && errno == EINTR)
        continue;
    if (*dir->link.text)
        unlink(dir->link.text);
    for (int i = 0; dir->temporary && i < JANITOR_POLLS && run_dir_has_services(dir->path); i++)
        usleep(JANITOR_POLL_MS * 1000);
    if (dir->temporary && (dir->fd = open(dir->path, O_RDONLY | O_DIRECTORY)) >= 0)
        clear_out(dir);
}

void run_dir_publish(RunDir *dir, const char *url) {
    Error error;
    if (!file_write_in(dir->path, URL_FILE, url, strlen(url), &error))
        log_warning("%s", error.text);
    FilePath target, link = file_path("%s/" TEMPORARY_PREFIX "%06x", temporary_parent(),
                                      (unsigned)(random_entropy() >> 40));
    if (!dir->temporary && realpath(dir->path, target.text) && symlink(target.text, link.text) == 0)
        dir->link = link;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return;
    dir->janitor = fork();
    if (dir->janitor == 0) {
        be_janitor(dir, ends[0]);
        _exit(0);
    }
    close(ends[0]);
    dir->lifeline = ends[1];
}

void run_dir_close(RunDir *dir) {
    if (*dir->link.text)
        unlink(dir->link.text);
    clear_out(dir);
    if (dir->janitor > 0 && kill(dir->janitor, SIGKILL) == 0)
        waitpid(dir->janitor, NULL, 0);
    if (dir->janitor)
        close(dir->lifeline);
    close(dir->fd);
    free(dir->path);
}

/* Finding a server */

const char *run_dir_named(const char *flag) {
    return flag ?: variable_read("COPPICE_RUN_DIR");
}

/* Anybody can make a name among the temporary folders, so only our own count. */
Buffer run_dir_list(void) {
    Buffer candidates = file_glob(temporary_parent(), TEMPORARY_PREFIX "*"), paths = {0};
    FOR_EACH_NAME(path, &candidates) {
        struct stat status;
        FilePath target;
        bool is_new = lstat(path, &status) == 0 && status.st_uid == geteuid() &&
                      run_dir_has_services(path) && realpath(path, target.text);
        FOR_EACH_NAME(known, &paths)
            is_new = is_new && strcmp(known, target.text) != 0;
        if (is_new)
            names_add(&paths, target.text);
    }
    buffer_free(&candidates);
    return paths;
}

char *run_dir_url(const char *path) {
    char line[MAX_URL_BYTES];
    file_read_line(file_path("%s/" URL_FILE, path).text, line, sizeof line);
    return *line && locks_is_supervised(path) ? xstrdup(line) : NULL;
}

/* Reports of deaths */

/* Its writer may not have reached the end. */
static bool is_of_the_living(const char *path, const Holder *holders, int count) {
    uint64_t boot_id = strtoull(strrchr(path, '-') + 1, NULL, 16);
    bool is_living = false;
    for (int i = 0; i < count; i++)
        is_living |= holders[i].record.boot_id == boot_id;
    return is_living;
}

static void move_report(const char *path, const char *folder) {
    Buffer text = {0};
    Error error;
    if (file_read_text(path, &text, &error) && file_make_folders(folder, 0700, &error) &&
        file_write_in(folder, strrchr(path, '/') + 1, text.data, text.length, &error))
        unlink(path);
    else
        log_debug("%s", error.text);
    buffer_free(&text);
    death_prune(folder);
}

void reports_keep(const char *run_dir) {
    AUTO_FREE char *folder = state_folder();
    AUTO_FREE char **paths = death_list(run_dir);
    int count;
    AUTO_FREE Holder *holders = locks_list_all(run_dir, &count);
    for (char **path = paths; *path && folder; path++)
        if (!is_of_the_living(*path, holders, count))
            move_report(*path, folder);
}

static void print_folder(const char *folder, FILE *out) {
    AUTO_FREE char **paths = death_list(folder);
    fprintf(out, "\nDeaths recorded in %s:%s\n", folder, *paths ? "" : " none");
    for (char **path = paths; *path; path++) {
        AUTO(buffer_free) Buffer text = {0};
        Error error;
        fprintf(out, "\n%s",
                file_read_text(*path, &text, &error) ? buffer_text(&text) : error.text);
    }
}

void reports_print(const char *flag, FILE *out) {
    AUTO_FREE char *kept = state_folder();
    if (kept)
        print_folder(kept, out);
    if (run_dir_named(flag)) {
        print_folder(run_dir_named(flag), out);
        return;
    }
    AUTO(buffer_free) Buffer running = run_dir_list();
    FOR_EACH_NAME(path, &running)
        print_folder(path, out);
}
