#include <fcntl.h>
#include <pthread.h>
#include <sched.h>

#include "engine/turn.h"
#include "service/liveness.h"
#include "tests/unit/scratch.h"
#include "tests/unit/unit.h"

enum { STEPS = 20, TAKERS = 3 };

static _Atomic int step_count;

typedef struct {
    Turn turn;
    int taken_at[STEPS];
} Taker;

/* Whether each of the others that has steps left waits for its turn. */
static bool is_awaited(const Turn *turn) {
    int waiting = 0;
    for (int64_t ticket = turn->ticket + 1; ticket < turn->queue->next_ticket; ticket++) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = ticket, .l_len = 1};
        waiting += fcntl(turn->fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    }
    return waiting >= MIN(TAKERS - 1, TAKERS * STEPS - step_count);
}

/* Each step lasts until the other workers wait, and the next is asked for at once. */
static void *take_turns(void *argument) {
    Taker *taker = argument;
    for (int i = 0; i < STEPS; i++) {
        turn_take(&taker->turn);
        taker->taken_at[i] = step_count++;
        while (!is_awaited(&taker->turn))
            sched_yield();
        turn_give(&taker->turn);
    }
    return NULL;
}

TEST(busy_workers_take_their_turns_in_order) {
    const char *folder = scratch_folder();
    Taker takers[TAKERS];
    pthread_t threads[TAKERS];
    for (int i = 0; i < TAKERS; i++) {
        takers[i].turn = turn_open(folder);
        ck_assert_int_eq(pthread_create(&threads[i], NULL, take_turns, &takers[i]), 0);
    }
    for (int i = 0; i < TAKERS; i++) {
        pthread_join(threads[i], NULL);
        for (int step = 1; step < STEPS; step++)
            ck_assert_int_eq(takers[i].taken_at[step], takers[i].taken_at[step - 1] + TAKERS);
        turn_close(&takers[i].turn);
    }
}

TEST(a_worker_goes_ahead_of_a_silent_holder_and_then_waits_no_more) {
    const char *folder = scratch_folder();
    Turn holder = turn_open(folder), waiter = turn_open(folder);
    Lock lock;
    ck_assert(lock_take(&lock, folder, ROLE_DECODE, 1, &(Identity){0}, &(Error){0}));
    lock.record->pulse_ms -= 2 * SILENCE_MS;
    turn_take(&holder);
    turn_take(&waiter);
    ck_assert(waiter.overdue && !holder.overdue);
    turn_give(&waiter);
    turn_give(&holder);
    turn_take(&waiter);
    ck_assert(!waiter.overdue);
    lock_give(&lock);
    turn_close(&holder);
    turn_close(&waiter);
}
