#include "base/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"

/* Long enough to bridge the gaps inside a forward pass. */
static const double SPIN_MS = 0.2;

static atomic_uint jobs_done;

/* How far a thread has prefetched in each of its runs of the expected memory. */
typedef struct {
    const char *data;
    size_t done;
} Lookahead;

struct Threads {
    /* The job. It changes only while no task is unfinished, so whoever holds a task may read it. */
    Task *task;
    void *context;
    int task_count;

    int count;
    pthread_t *ids;
    atomic_int started, sleepers, wakeups;
    atomic_bool stopping;
    alignas(64) atomic_int unclaimed;
    alignas(64) atomic_int unfinished;
    /* A torn pair does no harm, since a prefetch never faults. */
    alignas(64) const char *_Atomic expected;
    atomic_size_t expected_bytes;
    alignas(64) Lookahead callers;
};

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { FLUSH_SUBNORMALS = 0x8040 };
#define get_float_mode() _mm_getcsr()
#define set_float_mode(mode) _mm_setcsr(mode)
#define relax() _mm_pause()
#else /* Arm cores take subnormals at full speed */
enum { FLUSH_SUBNORMALS = 0 };
#define get_float_mode() 0u
#define set_float_mode(mode) ((void)(mode))
static inline void relax(void) {
    __asm__ volatile("yield");
}
#endif

/* Any thread may take any task, so one that the kernel has descheduled holds up at most its own. */
static void run_tasks(Threads *threads, int thread) {
    int left = atomic_load(&threads->unclaimed);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&threads->unclaimed, &left, left - 1))
            continue;
        threads->task(threads->context, threads->task_count - left, thread);
        atomic_fetch_sub(&threads->unfinished, 1);
        left = atomic_load(&threads->unclaimed);
    }
}

void threads_expect(Threads *threads, const void *data, size_t bytes) {
    atomic_store_explicit(&threads->expected, data, memory_order_relaxed);
    atomic_store_explicit(&threads->expected_bytes, bytes, memory_order_relaxed);
}

/* Prefetches a little more, unless the thread has had its fill. Its runs are spread over the whole,
 * so that every task gains alike. */
static bool look_ahead(Threads *threads, int thread, Lookahead *own) {
    enum { RUNS = 4, MOST_RUN_BYTES = 64 << 10, STEP_BYTES = 256 };
    const char *data = atomic_load_explicit(&threads->expected, memory_order_relaxed);
    if (!data)
        return false;
    size_t bytes = atomic_load_explicit(&threads->expected_bytes, memory_order_relaxed);
    size_t count = threads->count, run_bytes = bytes / RUNS / count;
    if (own->data != data)
        *own = (Lookahead){data, 0};
    if (own->done + STEP_BYTES > MIN(run_bytes, MOST_RUN_BYTES))
        return false;
    for (size_t run = thread; run < RUNS * count; run += count)
        for (size_t at = 0; at < STEP_BYTES; at += 64)
            __builtin_prefetch(data + run * run_bytes + own->done + at, 0, 2);
    own->done += STEP_BYTES;
    return true;
}

static bool has_news(Threads *threads) {
    return atomic_load(&threads->unclaimed) > 0 || atomic_load(&threads->stopping);
}

static void wait_for_news(Threads *threads) {
    for (double until = clock_ms() + SPIN_MS; clock_ms() < until; relax())
        if (has_news(threads))
            return;
    int seen = atomic_load(&threads->wakeups);
    atomic_fetch_add(&threads->sleepers, 1);
    if (!has_news(threads))
        syscall(SYS_futex, &threads->wakeups, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    atomic_fetch_sub(&threads->sleepers, 1);
}

static void wake_sleepers(Threads *threads) {
    if (atomic_load(&threads->sleepers) > 0) {
        atomic_fetch_add(&threads->wakeups, 1);
        syscall(SYS_futex, &threads->wakeups, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    }
}

static void *work(void *argument) {
    Threads *threads = argument;
    int thread = atomic_fetch_add(&threads->started, 1) + 1;
    set_float_mode(get_float_mode() | FLUSH_SUBNORMALS);
    Lookahead own = {0};
    while (!atomic_load(&threads->stopping)) {
        run_tasks(threads, thread);
        while (!has_news(threads) && look_ahead(threads, thread, &own))
            continue;
        wait_for_news(threads);
    }
    return NULL;
}

/* The cores in the affinity mask, within a container's CPU quota. */
static int usable_cores(void) {
    cpu_set_t cores;
    long count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    char limit[64], *rest;
    long quota = strtol(file_read_line("/sys/fs/cgroup/cpu.max", limit, sizeof limit), &rest, 10);
    long period = strtol(rest, NULL, 10);
    if (quota > 0 && period > 0)
        count = MIN(count, CEIL_DIV(quota, period));
    return (int)count;
}

bool thread_start(pthread_t *thread, void *(*body)(void *), void *argument) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    bool has_started = pthread_create(thread, NULL, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return has_started;
}

Threads *threads_new(int count) {
    Threads *threads = xaligned(sizeof *threads);
    *threads = (Threads){.count = count > 0 ? count : usable_cores()};
    threads->ids = xcalloc(threads->count, sizeof *threads->ids);
    for (int i = 1; i < threads->count; i++)
        if (!thread_start(&threads->ids[i], work, threads))
            threads->count = i;
    return threads;
}

int threads_count(const Threads *threads) {
    return threads->count;
}

void threads_run(Threads *threads, int task_count, Task *task, void *context) {
    unsigned mode = get_float_mode();
    set_float_mode(mode | FLUSH_SUBNORMALS);
    if (task_count == 1) {
        task(context, 0, 0);
    } else {
        threads->task = task;
        threads->context = context;
        threads->task_count = task_count;
        atomic_store(&threads->unfinished, task_count);
        atomic_store(&threads->unclaimed, task_count);
        wake_sleepers(threads);
        run_tasks(threads, 0);
        for (unsigned spins = 1; atomic_load(&threads->unfinished) > 0; spins++) {
            if (!look_ahead(threads, 0, &threads->callers))
                relax();
            if (spins % 1024 == 0)
                sched_yield();
        }
    }
    set_float_mode(mode);
    atomic_fetch_add_explicit(&jobs_done, 1, memory_order_relaxed);
}

unsigned threads_jobs_done(void) {
    return atomic_load_explicit(&jobs_done, memory_order_relaxed);
}

void threads_free(Threads *threads) {
    if (!threads)
        return;
    atomic_store(&threads->stopping, true);
    wake_sleepers(threads);
    for (int i = 1; i < threads->count; i++)
        pthread_join(threads->ids[i], NULL);
    free(threads->ids);
    free(threads);
}
