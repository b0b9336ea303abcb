#include "worker/turn.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

enum { TIMEOUT_MS = 5000, POLL_MICROSECONDS = 100 };

/* Bytes of the file. A worker holds the doorway while it waits for the turn, which keeps the last
 * holder from taking the turn straight back. */
enum { DOORWAY, TURN };

static char *path_in(const char *run_dir) {
    return xasprintf("%s/turn.lock", run_dir);
}

Turn turn_open(const char *run_dir) {
    char *path = path_in(run_dir);
    Turn turn = {.fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600)};
    free(path);
    return turn;
}

void turn_close(Turn *turn) {
    if (turn->fd >= 0)
        close(turn->fd);
    turn->fd = -1;
}

void turn_remove(const char *run_dir) {
    char *path = path_in(run_dir);
    unlink(path);
    free(path);
}

static bool set_lock(const Turn *turn, int byte, short type) {
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(turn->fd, F_OFD_SETLK, &lock) == 0;
}

static bool lock_by(const Turn *turn, int byte, double deadline) {
    while (!set_lock(turn, byte, F_WRLCK)) {
        if (clock_ms() >= deadline)
            return false;
        usleep(POLL_MICROSECONDS);
    }
    return true;
}

void turn_take(Turn *turn) {
    if (turn->fd < 0)
        return;
    double deadline = clock_ms() + (turn->overdue ? 0 : TIMEOUT_MS);
    turn->overdue = !(lock_by(turn, DOORWAY, deadline) && lock_by(turn, TURN, deadline));
    set_lock(turn, DOORWAY, F_UNLCK);
}

void turn_give(const Turn *turn) {
    if (turn->fd >= 0)
        set_lock(turn, TURN, F_UNLCK);
}
