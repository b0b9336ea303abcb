#include "launcher.h"

#include <errno.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/child.h"
#include "base/clock.h"
#include "base/memory.h"

enum { STOP_GRACE_MS = 5000 };

void launcher_init(Launcher *launcher) {
    *launcher = (Launcher){.watched = -1};
    sigemptyset(&launcher->signals);
    static const int numbers[] = {SIGINT, SIGTERM, SIGQUIT, SIGCHLD};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&launcher->signals, numbers[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not nohup */
        sigaddset(&launcher->signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &launcher->signals, &launcher->blocked_before);
    launcher->signal_fd = signalfd(-1, &launcher->signals, SFD_CLOEXEC | SFD_NONBLOCK);
    REQUIRE(launcher->signal_fd >= 0);
    /* Dispositions are inherited, and to ignore this one would lose stop requests. */
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = SIG_DFL}, &launcher->term_before);
    /* A closed log must not skip the clean-up. */
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, &launcher->pipe_before);
}

void launcher_restore_signals(const Launcher *launcher) {
    sigaction(SIGTERM, &launcher->term_before, NULL);
    sigaction(SIGPIPE, &launcher->pipe_before, NULL);
    sigprocmask(SIG_SETMASK, &launcher->blocked_before, NULL);
}

static void become_service(const Launcher *launcher, const char **arguments, const char *key) {
    /* Ctrl-C must reach only the parent, which stops the services in order. From a group of
     * their own, they can still log to the terminal if they ignore SIGTTOU. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    signal(SIGINT, SIG_DFL); /* which stops it, and a shell has a background job ignore */
    umask(077);              /* sockets stay private even in a folder that isn't */
    sigprocmask(SIG_UNBLOCK, &launcher->signals, NULL);
    if ((key ? setenv("COPPICE_API_KEY", key, 1) : unsetenv("COPPICE_API_KEY")) == 0)
        execv(arguments[0], (char *const *)arguments);
    log_error("can't start %s: %s", arguments[0], strerror(errno));
    _exit(127);
}

FilePath launcher_program(Role role) {
    return file_beside_program(file_path("coppice-%s", role_name(role)).text);
}

pid_t launcher_spawn(Launcher *launcher, Role role, const Options *options, Error *error) {
    REQUIRE(launcher->count < (int)COUNT_OF(launcher->children));
    FilePath program = launcher_program(role);
    const char **arguments = options_command(options, (const char *[]){program.text, NULL});
    pid_t pid = child_fork(program.text, error);
    /* Any user can read a command line, and only the gateway has a use for the key. */
    if (pid == 0)
        become_service(launcher, arguments, role == ROLE_GATEWAY ? options->api_key : NULL);
    if (pid > 0)
        launcher->children[launcher->count++] = (Launched){role, pid, 0};
    free(arguments);
    return MAX(pid, 0);
}

static bool reap_one(Launcher *launcher, Error *error) {
    Launched *child = launcher->children, *end = child + launcher->count;
    while (child < end && waitpid(child->pid, &child->status, WNOHANG) != child->pid)
        child++;
    if (child == end)
        return false;
    status_describe(child->role, child->status, error);
    launcher->ended = *child;
    *child = launcher->children[--launcher->count];
    return true;
}

/* An init system may signal every process at once. Stop signals are taken before any exit, so that
 * those exits are not mistaken for failures. */
static LauncherEvent next_event(Launcher *launcher, Error *error) {
    for (struct signalfd_siginfo info; read(launcher->signal_fd, &info, sizeof info) > 0;) {
        launcher->stop_signal = (int)info.ssi_signo;
        if (info.ssi_signo != SIGCHLD)
            return LAUNCHER_STOP_ASKED;
    }
    return reap_one(launcher, error) ? LAUNCHER_CHILD_ENDED : LAUNCHER_QUIET;
}

LauncherEvent launcher_wait(Launcher *launcher, int wait_ms, Error *error) {
    LauncherEvent event = next_event(launcher, error);
    if (event != LAUNCHER_QUIET)
        return event;
    struct pollfd fds[] = {{launcher->signal_fd, POLLIN, 0}, {launcher->watched, POLLIN, 0}};
    poll(fds, COUNT_OF(fds), wait_ms);
    return next_event(launcher, error);
}

void launcher_signal(pid_t child, int number) {
    kill(child, SIGCONT); /* first: it would upset a leak check at exit */
    kill(child, number);
}

/* Returns how many there were. Signal 0 only counts them. */
static int signal_children(const Launcher *launcher, bool cache_too, int number) {
    int count = 0;
    for (int i = 0; i < launcher->count; i++) {
        if (!cache_too && launcher->children[i].role == ROLE_CACHE)
            continue;
        if (number)
            launcher_signal(launcher->children[i].pid, number);
        count++;
    }
    return count;
}

/* False if the time ran out, or another stop signal came. */
static bool ask_to_stop(Launcher *launcher, bool cache_too, double grace_ms) {
    double deadline = clock_ms() + grace_ms;
    signal_children(launcher, cache_too, SIGINT);
    while (signal_children(launcher, cache_too, 0) > 0) {
        int left_ms = (int)(deadline - clock_ms());
        if (left_ms <= 0 || launcher_wait(launcher, left_ms, &(Error){0}) == LAUNCHER_STOP_ASKED)
            return false;
    }
    return true;
}

/* The cache goes last, as a worker that loses it complains. */
void launcher_stop(Launcher *launcher) {
    launcher->watched = -1;
    if (!ask_to_stop(launcher, false, STOP_GRACE_MS) ||
        !ask_to_stop(launcher, true, STOP_GRACE_MS + launcher->cache_seconds * 1000.0))
        signal_children(launcher, true, SIGKILL);
    for (int i = 0; i < launcher->count; i++)
        waitpid(launcher->children[i].pid, NULL, 0);
    launcher->count = 0;
    close(launcher->signal_fd);
}
