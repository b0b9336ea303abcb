#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/turn.h"
#include "service/liveness.h"
#include "tests/unit/scratch.h"
#include "tests/unit/unit.h"

static atomic_int rounds;

static void *take_a_round(void *turn) {
    turn_take(turn);
    rounds++;
    turn_give(turn);
    return NULL;
}

static bool has_a_waiter(const Turn *turn) {
    return turn->queue->next_ticket > turn->ticket + 1;
}

TEST(a_waiting_round_comes_before_the_next_chunk) {
    Turn prefill = turn_open(scratch_folder()), decode = turn_open(scratch_folder());
    turn_take(&prefill);
    for (int chunk = 0; chunk < 5; chunk++) {
        pthread_t thread;
        pthread_create(&thread, NULL, take_a_round, &decode);
        while (!has_a_waiter(&prefill) && rounds == chunk)
            usleep(1000);
        ck_assert_int_eq(rounds, chunk);
        turn_give(&prefill);
        turn_take(&prefill);
        ck_assert_int_eq(rounds, chunk + 1);
        pthread_join(thread, NULL);
    }
    turn_close(&prefill);
    turn_close(&decode);
}

TEST(a_paused_holder_is_passed_and_a_dead_one_frees_the_turn) {
    const char *folder = scratch_folder();
    pid_t holder = fork();
    if (holder == 0) {
        Lock lock;
        Turn turn = turn_open(folder);
        REQUIRE(lock_take(&lock, folder, ROLE_PREFILL, 1, &(Identity){0}, &(Error){0}));
        lock.record->pulse_ms = -2 * SILENCE_MS;
        turn_take(&turn);
        raise(SIGSTOP);
    }
    waitpid(holder, NULL, WUNTRACED);
    Turn turn = turn_open(folder);
    take_a_round(&turn);
    bool was_passed = turn.overdue;
    kill(holder, SIGKILL);
    waitpid(holder, NULL, 0);
    take_a_round(&turn);
    ck_assert(was_passed && !turn.overdue);
    turn_close(&turn);
}
