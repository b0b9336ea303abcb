#include "base/watchdog.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/death.h"
#include "base/threads.h"

enum { BUSY_MS = 10 /* of CPU time in a nap; idle threads use less */ };

static atomic_bool has_progressed, trusts_cpu_time;

static struct {
    pthread_t thread, watched;
    int timeout_seconds, stop;
    _Atomic int64_t *pulse_ms;
} watchdog;

void watchdog_note_progress(void) {
    atomic_store_explicit(&has_progressed, true, memory_order_relaxed);
}

void watchdog_trust_cpu_time(bool trusts) {
    atomic_store(&trusts_cpu_time, trusts);
    watchdog_note_progress();
}

static void *watch(void *unused) {
    (void)unused;
    int idle_naps = 0, most_naps = watchdog.timeout_seconds * (1000 / WATCHDOG_NAP_MS);
    double last_cpu_ms = 0;
    unsigned last_jobs = 0;
    while (poll(&(struct pollfd){watchdog.stop, POLLIN, 0}, 1, WATCHDOG_NAP_MS) <= 0) {
        double cpu_ms = clock_cpu_ms();
        unsigned jobs = threads_jobs_done();
        bool is_busy =
            jobs != last_jobs || (atomic_load(&trusts_cpu_time) && cpu_ms - last_cpu_ms >= BUSY_MS);
        last_cpu_ms = cpu_ms, last_jobs = jobs;
        idle_naps = atomic_exchange(&has_progressed, false) || is_busy ? 0 : idle_naps + 1;
        if (idle_naps <= most_naps / 4)
            atomic_store(watchdog.pulse_ms, (int64_t)clock_ms());
        if (idle_naps > most_naps)
            death_by_hanging(watchdog.watched, watchdog.timeout_seconds);
    }
    return NULL;
}

void watchdog_start(int timeout_seconds, _Atomic int64_t *pulse_ms) {
    watchdog.watched = pthread_self();
    watchdog.timeout_seconds = timeout_seconds;
    watchdog.pulse_ms = pulse_ms;
    watchdog.stop = eventfd(0, EFD_CLOEXEC);
    watchdog_trust_cpu_time(true);
    REQUIRE(watchdog.stop >= 0 && thread_start(&watchdog.thread, watch, NULL));
}

void watchdog_stop(void) {
    REQUIRE(eventfd_write(watchdog.stop, 1) == 0);
    pthread_join(watchdog.thread, NULL);
    close(watchdog.stop);
}
