#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"

enum { CACHE_LINE = 64 };

static void *checked(void *memory) {
    if (!memory) {
        log_error("%s", error_last_words = "out of memory");
        abort();
    }
    return memory;
}

void *xmalloc(size_t bytes) {
    return checked(malloc(MAX(bytes, 1)));
}

void *xcalloc(size_t count, size_t size) {
    return checked(calloc(MAX(count, 1), MAX(size, 1)));
}

void *xrealloc(void *memory, size_t bytes) {
    return checked(realloc(memory, MAX(bytes, 1)));
}

void *xaligned(size_t bytes) {
    return checked(aligned_alloc(CACHE_LINE, ROUND_UP(MAX(bytes, 1), CACHE_LINE)));
}

void *xmemdup(const void *memory, size_t bytes) {
    void *copy = xmalloc(bytes);
    return bytes ? memcpy(copy, memory, bytes) : copy;
}

char *xstrdup(const char *text) {
    return checked(strdup(text));
}

char *xasprintf(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return checked(length < 0 ? NULL : text);
}
