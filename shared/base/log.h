/* One dated line per event, on standard error, as text or JSON. No text that is logged can forge a
 * line. Nothing here allocates, so a signal handler may log. */
#pragma once

#include "base/error.h"

typedef enum { LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR } LogLevel;
typedef enum { LOG_TEXT, LOG_JSON } LogFormat;

/* `name` must outlive the process's logging. Until this is called: the program's name, at info. */
void log_configure(const char *name, LogLevel least);

/* For a server, which must not wait for whoever reads its log. Unless that is a file, lines go
 * through a bounded queue from now on, and those that don't fit are counted and dropped. */
void log_start(LogFormat format);

/* Waits for the queue, but not for long, and ends its use. exit() does so too. */
void log_finish(void);

/* The model that this thread's lines speak of, where a server has several; or NULL. */
void log_set_model(const char *name);

/* A member in JSON, and key=value after the message in text. */
typedef struct {
    const char *key;
    const char *text; /* one word; if it is empty, the field is left out */
    double number;    /* unless there is a text; left out if it is NaN */
} LogField;

#define LOG_FIELDS(...) ((const LogField[]){__VA_ARGS__, {0}})

void log_fields(LogLevel level, const LogField *fields, const char *format, ...) PRINTF_LIKE(3, 4);

#define log_write(level, ...) log_fields(level, NULL, __VA_ARGS__)
#define log_debug(...) log_write(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)

/* By which a client knows its request: one word, which needs no escaping anywhere. */
typedef struct {
    char text[128 + 1];
} RequestId;

#define log_request(level, id, ...)                                                                \
    log_fields(level, LOG_FIELDS({"request_id", .text = (id)->text}), __VA_ARGS__)

/* Says that the process stops for that signal. */
void log_stop(int signal_number);
