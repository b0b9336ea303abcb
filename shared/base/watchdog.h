/* A thread that ends the process when it stops making progress. It counts its own naps, and not the
 * clock, so time in which the whole process or machine stood still is no hang. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { WATCHDOG_NAP_MS = 250 };

/* A hang is reported as a fault of the calling thread, as in death.h. `*pulse_ms` follows
 * clock_ms(), but stops after a quarter of the timeout without progress. */
void watchdog_start(int timeout_seconds, _Atomic int64_t *pulse_ms);
void watchdog_stop(void);

/* Cheap, and for any thread, with or without a watchdog. A thread pool's jobs count unasked. */
void watchdog_note_progress(void);

/* Whether using the CPU is progress in itself, as it is at first: loading and saving are long, and
 * go through code that notes none. */
void watchdog_trust_cpu_time(bool trusts);
