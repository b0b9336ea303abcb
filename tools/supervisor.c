#include "supervisor.h"

#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"

enum { STOP_GRACE_MS = 5000 };

void supervisor_init(Supervisor *supervisor) {
    *supervisor = (Supervisor){0};
    sigemptyset(&supervisor->signals);
    static const int numbers[] = {SIGINT, SIGTERM, SIGQUIT, SIGCHLD};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&supervisor->signals, numbers[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not nohup */
        sigaddset(&supervisor->signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &supervisor->signals, NULL);
    /* Dispositions are inherited, and to ignore these would lose exits and stop requests. */
    signal(SIGCHLD, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    signal(SIGPIPE, SIG_IGN); /* a closed log must not skip the clean-up */
}

/* Returns only on failure. */
static void become_service(const Supervisor *supervisor, pid_t parent, char *const *arguments) {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        return;
    /* Ctrl-C must reach only the supervisor, which stops the services in order. From a group of
     * their own, they can still log to the terminal if they ignore SIGTTOU. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    umask(077); /* sockets stay private even in a folder that isn't */
    sigprocmask(SIG_UNBLOCK, &supervisor->signals, NULL);
    execv(arguments[0], arguments);
}

bool supervisor_start(Supervisor *supervisor, Role role, const char *run_dir, Error *error) {
    REQUIRE(supervisor->count < (int)COUNT_OF(supervisor->children));
    char name[32];
    snprintf(name, sizeof name, "coppice-%s", role_name(role));
    char *program = file_beside_program(name);
    /* The argument lets `ps` tell the services of one server from another's. */
    char *arguments[] = {program, "--run-dir", (char *)run_dir, NULL};

    pid_t parent = getpid(), pid = access(program, X_OK) == 0 ? fork() : -1;
    if (pid == 0) {
        become_service(supervisor, parent, arguments);
        log_error("can't start %s: %s", program, strerror(errno));
        _exit(127);
    }
    if (pid < 0)
        error_format(error, "can't start %s: %s", program, strerror(errno));
    else
        supervisor->children[supervisor->count++] = (Child){role, pid};
    free(program);
    return pid > 0;
}

/* Reaps every child that has ended. The error tells of the one most likely to be the cause: a
 * crash, before a failure, before a clean exit. */
static bool reap(Supervisor *supervisor, Error *error) {
    int worst = 0;
    for (int i = 0; i < supervisor->count; i++) {
        Child *child = &supervisor->children[i];
        int status;
        if (!child->pid || waitpid(child->pid, &status, WNOHANG) != child->pid)
            continue;
        child->pid = 0;
        int rank = WIFSIGNALED(status) ? 3 : WEXITSTATUS(status) ? 2 : 1;
        if (rank <= worst)
            continue;
        worst = rank;
        if (WIFSIGNALED(status))
            error_format(error, "the %s service was ended by signal %d (%s)",
                         role_name(child->role), WTERMSIG(status), strsignal(WTERMSIG(status)));
        else
            error_format(error, "the %s service exited with status %d", role_name(child->role),
                         WEXITSTATUS(status));
    }
    return worst > 0;
}

/* An init system may signal every process at once. The lowest signal is taken first, and SIGCHLD is
 * above all the stop signals, so those exits are not mistaken for failures. */
SupervisorEvent supervisor_wait(Supervisor *supervisor, int wait_ms, Error *error) {
    struct timespec limit = {wait_ms / 1000, wait_ms % 1000 * 1000000L};
    int number = sigtimedwait(&supervisor->signals, NULL, wait_ms < 0 ? NULL : &limit);
    if (number == SIGCHLD)
        return reap(supervisor, error) ? SUPERVISOR_CHILD_ENDED : SUPERVISOR_QUIET;
    return number > 0 ? SUPERVISOR_STOP_ASKED : SUPERVISOR_QUIET;
}

bool supervisor_has_child(const Supervisor *supervisor, pid_t pid) {
    for (int i = 0; i < supervisor->count; i++)
        if (pid > 0 && supervisor->children[i].pid == pid)
            return true;
    return false;
}

/* Returns how many there were. Signal 0 only counts them. */
static int signal_children(const Supervisor *supervisor, bool cache_too, int number) {
    int live = 0;
    for (const Child *child = supervisor->children;
         child < supervisor->children + supervisor->count; child++)
        if (child->pid && (cache_too || child->role != ROLE_CACHE))
            live += kill(child->pid, number) == 0;
    return live;
}

/* False if the time ran out, or another stop signal came. */
static bool ask_to_stop(Supervisor *supervisor, bool cache_too, double deadline) {
    signal_children(supervisor, cache_too,
                    SIGCONT); /* first: it would upset a leak check at exit */
    signal_children(supervisor, cache_too, SIGTERM);
    Error ignored;
    while (signal_children(supervisor, cache_too, 0) > 0) {
        int left_ms = (int)(deadline - clock_ms());
        if (left_ms <= 0 || supervisor_wait(supervisor, left_ms, &ignored) == SUPERVISOR_STOP_ASKED)
            return false;
    }
    return true;
}

/* The cache goes last: a worker that loses it takes that for a failure. */
void supervisor_stop(Supervisor *supervisor) {
    double deadline = clock_ms() + STOP_GRACE_MS;
    if (!ask_to_stop(supervisor, false, deadline) || !ask_to_stop(supervisor, true, deadline))
        signal_children(supervisor, true, SIGKILL);
    for (int i = 0; i < supervisor->count; i++)
        if (supervisor->children[i].pid)
            waitpid(supervisor->children[i].pid, NULL, 0);
    supervisor->count = 0;
}
