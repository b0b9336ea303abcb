/* A service that is started by itself, as under Compose, and is given several models. It runs a
 * copy of itself for each, and restarts any that ends, since whoever started it could restart only
 * all of them together. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/child.h"
#include "base/clock.h"
#include "service/service.h"

enum { FIRST_DELAY_MS = 100, LONGEST_DELAY_MS = 10000, RETRY_POLL_MS = 20 };

int restart_delay_ms(int failures) {
    return failures ? MIN(FIRST_DELAY_MS << MIN(failures - 1, 16), LONGEST_DELAY_MS) : 0;
}

bool status_is_fault(int status) {
    return WIFSIGNALED(status) ? death_is_crash(WTERMSIG(status))
                               : WEXITSTATUS(status) && WEXITSTATUS(status) != STATUS_START_AGAIN;
}

void status_describe(Role role, int status, Error *how) {
    if (WIFSIGNALED(status))
        error_format(how, "the %s service was ended by signal %d (%s)", role_name(role),
                     WTERMSIG(status), strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status) == STATUS_START_AGAIN)
        error_format(how, "the %s service left, to start again", role_name(role));
    else
        error_format(how, "the %s service exited with status %d", role_name(role),
                     WEXITSTATUS(status));
}

typedef struct {
    Options options; /* with --only-model */
    pid_t pid;       /* 0 until `start_at` */
    double start_at; /* of this process, or the next */
    int failures;    /* in a row */
} ModelProcess;

static void start_later(ModelProcess *process, bool has_failed, const Error *how) {
    bool was_stable = clock_ms() - process->start_at > STABLE_MS;
    process->failures = (was_stable || !has_failed ? 0 : process->failures) + has_failed;
    process->pid = 0;
    process->start_at = clock_ms() + restart_delay_ms(process->failures);
    log_set_model(process->options.only_model);
    log_write(has_failed ? LOG_WARNING : LOG_INFO, "%s; starting another in %.1f s", how->text,
              restart_delay_ms(process->failures) / 1e3);
}

static void start(ModelProcess *process, Role role) {
    FilePath program = file_beside_program(file_path("coppice-%s", role_name(role)).text);
    AUTO_FREE const char **arguments =
        options_command(&process->options, (const char *[]){program.text, NULL});
    Error error;
    process->start_at = clock_ms();
    process->pid = child_fork(program.text, &error);
    if (process->pid == 0) {
        execv(program.text, (char *const *)arguments);
        _exit(127);
    }
    if (process->pid < 0)
        start_later(process, true, &error);
}

/* Reaps one that has ended, and starts one that is due. */
static void tend(ModelProcess *process, Role role, bool is_stopping) {
    int status;
    if (process->pid && waitpid(process->pid, &status, WNOHANG) == process->pid) {
        Error how;
        status_describe(role, status, &how);
        process->pid = 0;
        if (!is_stopping)
            start_later(process, status_is_fault(status), &how);
    }
    if (!process->pid && !is_stopping && clock_ms() >= process->start_at)
        start(process, role);
}

int service_run_each_model(Role role, const Options *options) {
    sigset_t signals = service_stop_signals();
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    ModelProcess processes[MAX_MODELS], *end = processes + options->model_count;
    for (int i = 0; i < options->model_count; i++) {
        processes[i] = (ModelProcess){.options = *options};
        processes[i].options.only_model = options_name_at(options, i);
    }
    for (bool is_stopping = false;;) {
        int running = 0;
        for (ModelProcess *process = processes; process < end; process++) {
            tend(process, role, is_stopping);
            running += process->pid != 0;
        }
        if (is_stopping && !running)
            return 0;
        struct timespec soon = {.tv_nsec = RETRY_POLL_MS * 1000000L};
        int number = sigtimedwait(&signals, NULL, running < options->model_count ? &soon : NULL);
        if (number < 0 || number == SIGCHLD)
            continue;
        is_stopping = true;
        for (const ModelProcess *process = processes; process < end; process++)
            if (process->pid && kill(process->pid, SIGCONT) == 0)
                kill(process->pid, number);
    }
}
