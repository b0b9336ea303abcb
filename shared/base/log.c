#include "base/log.h"

#include <errno.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static const char *log_name;
static _Thread_local const char *log_model;
static LogLevel least_level = LOG_INFO;

void log_configure(const char *name, LogLevel least) {
    log_name = name;
    least_level = least;
}

void log_set_model(const char *name) {
    log_model = name;
}

static int write_escaped(const char *text, char *out) {
    int length = 0;
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < 0x20 || *c == 0x7F)
            length += snprintf(out + length, 5, "\\x%02x", *c);
        else
            out[length++] = (char)*c;
    }
    return length;
}

void log_write(LogLevel level, const char *format, ...) {
    static const char *const labels[] = {"debug: ", "", "warning: ", "error: "};
    if (level < least_level)
        return;

    char text[1024], model[96] = "";
    FORMAT_INTO(text, format);
    if (log_model)
        snprintf(model, sizeof model, "[%.90s] ", log_model);

    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);

    char line[4 * (sizeof text + sizeof model) + 128];
    int length = snprintf(line, sizeof line, "%02d:%02d:%02d.%03ld %-9.32s %s", local.tm_hour,
                          local.tm_min, local.tm_sec, now.tv_nsec / 1000000,
                          log_name ? log_name : program_invocation_short_name, labels[level]);
    length += write_escaped(model, line + length);
    length += write_escaped(text, line + length);
    line[length++] = '\n';
    /* One write, so that processes don't interleave, and none of stdio's locks, for a crash. */
    while (write(STDERR_FILENO, line, (size_t)length) < 0 && errno == EINTR)
        continue;
}
