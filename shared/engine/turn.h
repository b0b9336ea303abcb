/* Workers share the CPU's threads, or the GPU, by taking turns, a round or a chunk at a time. A
 * GPU's driver would otherwise slice its time between them, and lose some at each switch.
 *
 * The workers of all models stand in one queue, so each waits for at most one pass of each other. A
 * place in it is a lock on the byte of a file that has its ticket's number, and so ends with the
 * process. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* In the file. */
typedef struct {
    atomic_uint bell; /* counts unlocks. Waiters sleep on it: polling would slow the holder */
    _Atomic int64_t next_ticket;
} TurnQueue;

typedef struct {
    const char *run_dir;
    int fd;       /* -1: no turns are taken */
    bool overdue; /* the last wait timed out, so its holder may be paused: don't wait again */
    TurnQueue *queue;
    int64_t ticket;
} Turn;

/* `run_dir` is the server's, and must outlive it. */
Turn turn_open(const char *run_dir);
void turn_close(Turn *turn);

/* Removes the file that the turns are locks on. */
void turn_remove(const char *run_dir);

/* Waits for the turn, but not for ever, and not long while a worker is silent. */
void turn_take(Turn *turn);
void turn_give(const Turn *turn);
