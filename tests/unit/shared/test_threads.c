#include <stdatomic.h>
#include <unistd.h>

#include "base/threads.h"
#include "tests/unit/unit.h"

enum { THREADS = 4, MOST_TASKS = 50 };

typedef struct {
    int runs[MOST_TASKS];
    atomic_bool busy[THREADS];
} Tally;

static void count_run(void *context, int task, int thread) {
    Tally *tally = context;
    bool alone = !atomic_exchange(&tally->busy[thread], true);
    tally->runs[task] += alone;
    atomic_store(&tally->busy[thread], false);
}

TEST(each_task_runs_once_whether_threads_spin_or_sleep) {
    Threads *threads = threads_new(THREADS);
    for (int job = 0; job < 1000; job++) {
        Tally tally = {0};
        int tasks = job % MOST_TASKS, wrong = 0;
        threads_run(threads, tasks, count_run, &tally);
        for (int i = 0; i < MOST_TASKS; i++)
            wrong += tally.runs[i] != (i < tasks);
        ck_assert_int_eq(wrong, 0);
        if (job % 100 == 0)
            usleep(2000);
    }
    threads_free(threads);
}
