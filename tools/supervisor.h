/* The service processes of one server, as children of this one. They die with it. */
#pragma once

#include <signal.h>
#include <sys/types.h>

#include "bus/service.h"

typedef struct {
    Role role;
    pid_t pid; /* 0 once it has been reaped */
} Child;

typedef struct {
    Child children[3 + 2 * MAX_WORKERS];
    int count;
    sigset_t signals; /* blocked, and taken by supervisor_wait() */
} Supervisor;

typedef enum { SUPERVISOR_QUIET, SUPERVISOR_STOP_ASKED, SUPERVISOR_CHILD_ENDED } SupervisorEvent;

/* From here on, a stop signal waits for supervisor_wait() instead of ending the process. */
void supervisor_init(Supervisor *supervisor);

/* Starts coppice-ROLE from this program's folder. Its options are in the environment. */
bool supervisor_start(Supervisor *supervisor, Role role, const char *run_dir, Error *error);

/* Waits for an event, or for `wait_ms` if that is not negative. For a child that ended, the error
 * says which and how. */
SupervisorEvent supervisor_wait(Supervisor *supervisor, int wait_ms, Error *error);

bool supervisor_has_child(const Supervisor *supervisor, pid_t pid);

/* Asks every child to stop, kills those that don't in time or at a second signal, and reaps all. */
void supervisor_stop(Supervisor *supervisor);
