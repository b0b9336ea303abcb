#include "service/residency.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/file.h"

static FilePath path_of(const Options *options) {
    return file_path("%s/" RESIDENCY_FILE, options->run_dir);
}

static int open_file(const Options *options, int flags) {
    return open(path_of(options).text, flags | O_CLOEXEC | O_NOFOLLOW, 0600);
}

bool residency_is_wanted(const Options *options) {
    struct stat status;
    return !options->idle_unload || (stat(path_of(options).text, &status) == 0 && !status.st_size);
}

void residency_report(const Options *options, const LoadFailure *failure) {
    AUTO(file_close) int fd = options->idle_unload ? open_file(options, O_WRONLY) : -1;
    if (fd >= 0 && write(fd, failure, sizeof *failure) != sizeof *failure)
        log_warning("can't tell the gateway of the failure: %s", strerror(errno));
}

bool residency_want(const Options *options, Error *error) {
    AUTO(file_close) int fd = open_file(options, O_WRONLY | O_CREAT | O_TRUNC);
    return fd >= 0 ||
           error_set(error, "can't write %s: %s", path_of(options).text, strerror(errno));
}

void residency_drop(const Options *options) {
    unlink(path_of(options).text);
}

bool residency_has_failed(const Options *options, LoadFailure *failure) {
    AUTO(file_close) int fd = open_file(options, O_RDONLY);
    bool has = fd >= 0 && read(fd, failure, sizeof *failure) == sizeof *failure;
    failure->error.text[sizeof failure->error.text - 1] = '\0';
    return has;
}
