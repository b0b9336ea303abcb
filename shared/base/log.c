#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/utf8.h"

enum { QUEUE_BYTES = 256 << 10, FLUSH_MS = 1000 };
enum { FIELD_BYTES = 1024 }; /* of a line, which the message leaves for what follows it */

static const char *log_name;
static _Thread_local const char *log_model;
static LogLevel least_level = LOG_INFO;
static LogFormat log_format;

/* One write of so much is atomic, so processes don't interleave. */
typedef struct {
    int length;
    char text[PIPE_BUF - sizeof(int)];
} Line;

void log_configure(const char *name, LogLevel least) {
    log_name = name;
    least_level = least;
}

void log_set_model(const char *name) {
    log_model = name;
}

/* The queue. It is a pipe, so that adding a line takes no lock. */

static int queue[2];
static atomic_bool is_queuing;
static atomic_int queued, dropped;

static bool write_once(int fd, const void *data, size_t bytes) {
    ssize_t written;
    do
        written = write(fd, data, bytes);
    while (written < 0 && errno == EINTR);
    return written >= 0;
}

static void send_line(const Line *line) {
    if (!is_queuing)
        write_once(STDERR_FILENO, line->text, (size_t)line->length);
    else if (write_once(queue[1], line, sizeof line->length + (size_t)line->length))
        queued++;
    else
        dropped++;
}

static void *copy_lines(void *unused) {
    Line line;
    while (read(queue[0], &line.length, sizeof line.length) == sizeof line.length &&
           read(queue[0], line.text, (size_t)line.length) == line.length) {
        write_once(STDERR_FILENO, line.text, (size_t)line.length);
        int count = queued <= 1 ? atomic_exchange(&dropped, 0) : 0;
        if (count)
            log_warning("dropped %d lines, because the log was not read in time", count);
        queued--;
    }
    return unused;
}

void log_start(LogFormat format) {
    log_format = format;
    tzset(); /* which allocates */
    struct stat status;
    if (fstat(STDERR_FILENO, &status) != 0 || S_ISREG(status.st_mode))
        return;
    REQUIRE(pipe2(queue, O_CLOEXEC) == 0 && fcntl(queue[1], F_SETFL, O_NONBLOCK) == 0);
    fcntl(queue[1], F_SETPIPE_SZ, QUEUE_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, copy_lines, NULL) == 0);
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    is_queuing = true;
    atexit(log_finish);
}

void log_finish(void) {
    for (double until = clock_ms() + FLUSH_MS; is_queuing && queued > 0 && clock_ms() < until;)
        usleep(1000);
    is_queuing = false;
}

/* Lines */

static void PRINTF_LIKE(2, 3) add(Line *line, const char *format, ...) {
    char piece[128];
    FORMAT_INTO(piece, format);
    size_t length = MIN(strlen(piece), sizeof line->text - (size_t)line->length);
    memcpy(line->text + line->length, piece, length);
    line->length += (int)length;
}

/* Control characters, and bytes that are not UTF-8, are escaped. It is cut where `spared` bytes of
 * the line are left. */
static void add_escaped(Line *line, const char *text, int spared) {
    bool is_json = log_format == LOG_JSON;
    const char *end = text + strlen(text), *valid_end = text;
    for (; text < end; text++) {
        unsigned char byte = (unsigned char)*text;
        if (text >= valid_end)
            valid_end = text + utf8_valid_length(text, (size_t)(end - text));
        bool is_valid = text < valid_end, continues = is_valid && (byte & 0xC0) == 0x80;
        if (!continues && line->length + spared >= (int)sizeof line->text)
            return;
        if (byte < 0x20 || byte == 0x7F || !is_valid)
            add(line, is_json ? "\\u%04x" : "\\x%02x", byte);
        else if (is_json && (byte == '"' || byte == '\\'))
            add(line, "\\%c", byte);
        else
            line->text[line->length++] = (char)byte;
    }
}

static void add_field(Line *line, const LogField *field, int spared) {
    if (field->text ? !*field->text : isnan(field->number))
        return;
    const char *quote = log_format == LOG_JSON && field->text ? "\"" : "";
    add(line, log_format == LOG_JSON ? ",\"%s\":%s" : " %s=%s", field->key, quote);
    if (field->text)
        add_escaped(line, field->text, spared);
    else
        add(line, "%.15g", field->number);
    add(line, "%s", quote);
}

/* As in RFC 3339. False in a signal handler that has interrupted this, which holds a lock. */
static bool add_time(Line *line) {
    static _Thread_local volatile sig_atomic_t is_busy;
    if (is_busy)
        return false;
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    is_busy = true;
    localtime_r(&now.tv_sec, &local);
    is_busy = false;
    long minutes = labs(local.tm_gmtoff) / 60;
    add(line, "%d-%02d-%02dT%02d:%02d:%02d.%03ld%c%02ld:%02ld", local.tm_year + 1900,
        local.tm_mon + 1, local.tm_mday, local.tm_hour, local.tm_min, local.tm_sec,
        now.tv_nsec / 1000000, local.tm_gmtoff < 0 ? '-' : '+', minutes / 60, minutes % 60);
    return true;
}

void log_fields(LogLevel level, const LogField *fields, const char *format, ...) {
    static const char *const levels[] = {"debug", "info", "warning", "error"};
    if (level < least_level)
        return;
    char message[1024], model[96];
    FORMAT_INTO(message, format);
    snprintf(model, sizeof model, "%s", log_model ?: "");
    const char *name = log_name ?: program_invocation_short_name;

    Line line = {0};
    bool is_json = log_format == LOG_JSON;
    add(&line, "%s", is_json ? "{\"time\":\"" : "");
    if (!add_time(&line))
        return;
    if (is_json) {
        add(&line, "\",\"level\":\"%s\",\"service\":\"%.32s\",\"pid\":%d", levels[level], name,
            getpid());
        add_field(&line, &(LogField){"model", .text = model}, FIELD_BYTES);
        add_field(&line, &(LogField){"message", .text = message}, FIELD_BYTES);
    } else {
        add(&line, " %-9.32s ", name);
        if (level != LOG_INFO)
            add(&line, "%s: ", levels[level]);
        if (*model) {
            add(&line, "[");
            add_escaped(&line, model, FIELD_BYTES);
            add(&line, "] ");
        }
        add_escaped(&line, message, FIELD_BYTES);
    }
    for (; fields && fields->key; fields++)
        add_field(&line, fields, FIELD_BYTES / 4);
    add(&line, "%s\n", is_json ? "}" : "");
    send_line(&line);
}

void log_stop(int signal_number) {
    log_info("stopping on SIG%s", sigabbrev_np(signal_number));
}
