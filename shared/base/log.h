/* One line per event, on standard error. Control characters are escaped, so no text that is
 * logged can forge a line. */
#pragma once

#include "base/error.h"

typedef enum { LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR } LogLevel;

/* `name` must outlive the process's logging. Until this is called: the program's name, at info. */
void log_configure(const char *name, LogLevel least);

/* The model that this thread's lines speak of, where a server has several; or NULL. */
void log_set_model(const char *name);

void log_write(LogLevel level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_debug(...) log_write(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)
