#pragma once

#include <time.h>

/* Monotonic milliseconds, comparable between the processes of one machine. */
static inline double clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

/* Of all this process's threads. */
static inline double clock_cpu_ms(void) {
    return (double)clock() * 1e3 / CLOCKS_PER_SEC;
}

/* A deadline for pthread's timed calls. */
static inline struct timespec clock_after(clockid_t which, long ms) {
    struct timespec when;
    clock_gettime(which, &when);
    long nanoseconds = when.tv_nsec + ms * 1000000;
    when.tv_sec += nanoseconds / 1000000000;
    when.tv_nsec = nanoseconds % 1000000000;
    return when;
}
