/* A pool that runs numbered tasks. Its threads spin briefly between jobs, then sleep. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

/* One thread, outside any pool. It blocks every signal but those of its own faults, so the others
 * go to the main thread. */
bool thread_start(pthread_t *thread, void *(*body)(void *), void *argument);

typedef struct Threads Threads;

/* `thread` is below threads_count(), and no two tasks run under one at once. Tasks run with
 * subnormal floats flushed to zero, which would otherwise stall x86 cores. */
typedef void Task(void *context, int task, int thread);

/* `count` includes the calling thread; 0 takes one for each core that the process may use. */
Threads *threads_new(int count);
int threads_count(const Threads *threads);

/* Returns when all tasks are done. One caller at a time. */
void threads_run(Threads *threads, int task_count, Task *task, void *context);

/* Names the memory that a later job will read, or NULL. Until the next call, a thread that waits
 * prefetches some of it. */
void threads_expect(Threads *threads, const void *data, size_t bytes);

/* By all the process's pools: the sign of progress within a long pass. It wraps. */
unsigned threads_jobs_done(void);

void threads_free(Threads *threads);
