#include "engine/turn.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "service/liveness.h"

enum { TIMEOUT_MS = 5000, NAP_MS = 20 /* a holder that dies rings no bell */ };
enum { LOOK_MS = 250 }; /* between looks for a silent worker */

#define TURN_FILE "%s/turn.lock"

Turn turn_open(const char *run_dir) {
    Turn turn = {.run_dir = run_dir};
    turn.queue = file_map_shared(file_path(TURN_FILE, run_dir).text, sizeof *turn.queue, &turn.fd);
    return turn;
}

void turn_close(Turn *turn) {
    if (turn->fd >= 0)
        munmap(turn->queue, sizeof *turn->queue);
    file_close(&turn->fd);
}

void turn_remove(const char *run_dir) {
    unlink(file_path(TURN_FILE, run_dir).text);
}

static bool set_lock(const Turn *turn, int64_t byte, short type) {
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(turn->fd, F_OFD_SETLK, &lock) == 0;
}

static bool is_a_worker_silent(const Turn *turn) {
    int count;
    Holder *holders = locks_list_all(turn->run_dir, &count);
    bool is_silent = false;
    for (int i = 0; i < count; i++)
        is_silent |= role_is_worker(holders[i].role) && holders[i].presence == PRESENCE_SILENT;
    free(holders);
    return is_silent;
}

static void unlock(const Turn *turn) {
    set_lock(turn, turn->ticket, F_UNLCK);
    atomic_fetch_add(&turn->queue->bell, 1);
    syscall(SYS_futex, &turn->queue->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* The byte is locked before the ticket is drawn, so that whoever comes next sees it. A worker that
 * was paused between the two is passed over. */
static void draw_ticket(Turn *turn) {
    for (double deadline = clock_ms() + SILENCE_MS;; sched_yield()) {
        int64_t next = turn->ticket = atomic_load(&turn->queue->next_ticket);
        bool is_free = set_lock(turn, next, F_WRLCK) || errno != EAGAIN;
        if ((is_free || clock_ms() > deadline) &&
            atomic_compare_exchange_strong(&turn->queue->next_ticket, &next, next + 1))
            return;
        if (is_free)
            unlock(turn);
    }
}

static bool is_first(const Turn *turn) {
    struct flock earlier = {.l_type = F_WRLCK, .l_len = turn->ticket};
    return !turn->ticket || fcntl(turn->fd, F_OFD_GETLK, &earlier) != 0 ||
           earlier.l_type == F_UNLCK;
}

static bool wait_until_first(const Turn *turn, double deadline) {
    for (double look_at = clock_ms() + LOOK_MS;;) {
        unsigned rings = atomic_load(&turn->queue->bell);
        if (is_first(turn))
            return true;
        if (clock_ms() >= deadline)
            return false;
        if (clock_ms() >= look_at) {
            if (is_a_worker_silent(turn))
                return false;
            look_at += LOOK_MS;
        }
        watchdog_note_progress();
        syscall(SYS_futex, &turn->queue->bell, FUTEX_WAIT, rings,
                &(struct timespec){.tv_nsec = NAP_MS * 1000000L}, NULL, 0);
    }
}

void turn_take(Turn *turn) {
    if (turn->fd < 0)
        return;
    draw_ticket(turn);
    turn->overdue = !wait_until_first(turn, clock_ms() + (turn->overdue ? 0 : TIMEOUT_MS));
}

void turn_give(const Turn *turn) {
    if (turn->fd >= 0)
        unlock(turn);
}
