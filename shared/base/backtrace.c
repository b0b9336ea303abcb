#include "base/backtrace.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <stdint.h>
#include <stdio.h>

/* GCC comes with libbacktrace, which reads functions and lines from the program's own file. */
#ifdef HAVE_LIBBACKTRACE
#include <backtrace.h>
#endif

enum { MAX_FRAMES = 48 };

typedef struct {
    FrameHandler *handler;
    void *context;
    int lines;
} Walk;

#ifdef HAVE_LIBBACKTRACE
static void ignore_error(void *data, const char *text, int number) {
    (void)data, (void)text, (void)number;
}

static int tell_line(void *data, uintptr_t address, const char *file, int line,
                     const char *function) {
    (void)address;
    Walk *walk = data;
    if (file && function) {
        char text[512];
        snprintf(text, sizeof text, "%s (%s:%d)", function, file, line);
        walk->handler(walk->context, text);
        walk->lines++;
    }
    return 0;
}

/* More than one where calls were inlined. */
static void tell_lines(Walk *walk, const void *address) {
    static struct backtrace_state *state;
    if (!state)
        state = backtrace_create_state(NULL, 1, ignore_error, NULL);
    if (state)
        backtrace_pcinfo(state, (uintptr_t)address, tell_line, ignore_error, walk);
}
#else
#define tell_lines(walk, address) ((void)0)
#endif

/* As addr2line takes it. */
static void tell_offset(const Walk *walk, const char *address) {
    Dl_info module = {.dli_fname = ""};
    dladdr(address, &module);
    char text[512];
    snprintf(text, sizeof text, "%s (%s+%#tx)", module.dli_sname ?: "?", module.dli_fname,
             address - (const char *)module.dli_fbase);
    walk->handler(walk->context, text);
}

void backtrace_prepare(void) {
    backtrace((void *[1]){0}, 1); /* the first call loads the unwinder */
}

void backtrace_walk(FrameHandler *handler, void *context) {
    void *frames[MAX_FRAMES];
    int count = backtrace(frames, MAX_FRAMES);
    for (int i = 1; i < count; i++) {
        Walk walk = {handler, context, 0};
        const char *call = (const char *)frames[i] - 1; /* a frame has the address to return to */
        tell_lines(&walk, call);
        if (!walk.lines)
            tell_offset(&walk, call);
    }
}
