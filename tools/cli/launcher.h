/* The service processes of one server, as children of this one. They die with it. */
#pragma once

#include <signal.h>
#include <sys/types.h>

#include "service/service.h"

/* For one model, with room for a replacement beside the tokenizer, and beside the workers of each
 * role. */
enum { MAX_REPLICAS = 3 + 2 * MAX_WORKERS + 3 };

typedef struct {
    Role role;
    pid_t pid;
    int status; /* from waitpid(), once it has ended */
} Launched;

typedef struct {
    Launched children[MAX_MODELS * MAX_REPLICAS];
    int count;
    Launched ended;    /* for LAUNCHER_CHILD_ENDED */
    int stop_signal;   /* for LAUNCHER_STOP_ASKED */
    int watched;       /* a descriptor that ends a wait by being readable, or -1 */
    int cache_seconds; /* that the cache gets to stop, beyond what the others get */

    /* Private. */
    sigset_t signals; /* blocked, and read from `signal_fd` */
    int signal_fd;
    sigset_t blocked_before;
    struct sigaction term_before, pipe_before;
} Launcher;

typedef enum { LAUNCHER_QUIET, LAUNCHER_STOP_ASKED, LAUNCHER_CHILD_ENDED } LauncherEvent;

/* From here on, a stop signal waits for launcher_wait() instead of ending the process. */
void launcher_init(Launcher *launcher);

/* The path of coppice-ROLE, in this program's folder. */
FilePath launcher_program(Role role);

/* Starts that with these options, which name the run folder. Gives its pid, or 0. */
pid_t launcher_spawn(Launcher *launcher, Role role, const Options *options, Error *error);

/* Waits for an event, or for `wait_ms` if that is not negative. For a child that ended, the error
 * says which and how. */
LauncherEvent launcher_wait(Launcher *launcher, int wait_ms, Error *error);

/* It resumes the child first, in case it is paused. */
void launcher_signal(pid_t child, int number);

/* Stops every child at once, kills those that don't in time or at a second signal, and reaps all.
 * Stop signals still wait, so that the caller can clean up. */
void launcher_stop(Launcher *launcher);

/* For a process that goes on after that: signals act as they did before launcher_init(). */
void launcher_restore_signals(const Launcher *launcher);
