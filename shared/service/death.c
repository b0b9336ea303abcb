/* What a signal handler reaches here allocates nothing. */
#include "service/death.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/version.h"

/* GCC comes with libbacktrace, which reads functions and lines from the program's own file. */
#ifdef HAVE_LIBBACKTRACE
#include <backtrace.h>
#endif

#define REPORT_PREFIX "death-"

enum { HANDLER_STACK_BYTES = 256 << 10, HANDLER_SECONDS = 10, MAX_FRAMES = 48 };

static const struct {
    int number;
    const char *name;
} crashes[] = {
    {SIGSEGV, "a segmentation fault"}, {SIGBUS, "a bus error"}, {SIGILL, "an illegal instruction"},
    {SIGFPE, "an arithmetic fault"},   {SIGABRT, "an abort"},
};

static struct {
    const char *run_dir;
    Role role;
    Record *record;
} self;
static atomic_int hung_seconds;

/* Reports */

typedef struct {
    int fd; /* -1 if the file can't be made, or is there already */
    bool is_logged;
    int frames; /* that have been named */
} Report;

static void PRINTF_LIKE(2, 3) say(const Report *report, const char *format, ...) {
    char line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    size_t length = strlen(line);
    line[length] = '\n';
    if (report->fd >= 0 && write(report->fd, line, length + 1) < 0)
        log_debug("can't write the report");
    if (report->is_logged)
        log_error("%.*s", (int)length, line);
}

static Report begin_report(const char *run_dir, Role role, const Record *record, const char *cause,
                           bool is_logged) {
    FilePath path = file_path("%s/" REPORT_PREFIX "%s-%016" PRIx64 ".txt", run_dir, role_name(role),
                              record->boot_id);
    Report report = {.fd = open(path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
    char date[32];
    strftime(date, sizeof date, "%F %T UTC", gmtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    say(&report, "%s: the %s service (pid %d, version %s, build %s)", date, role_name(role),
        record->pid, coppice_version, coppice_build);
    if (*record->model)
        say(&report, "of the model %.*s", (int)sizeof record->model, record->model);
    report.is_logged = is_logged;
    say(&report, "%s", cause);
    for (int i = 0; i < MIN(record->note.request_count, MAX_BATCH); i++)
        say(&report, "it was working on request %016" PRIx64, record->note.requests[i]);
    return report;
}

void death_record(const char *run_dir, Role role, const Record *record, const char *cause) {
    Report report = begin_report(run_dir, role, record, cause, false);
    file_close(&report.fd);
    death_prune(run_dir);
}

/* Backtraces */

#ifdef HAVE_LIBBACKTRACE
static void ignore_error(void *data, const char *text, int number) {
    (void)data, (void)text, (void)number;
}

static int say_line(void *data, uintptr_t address, const char *file, int line,
                    const char *function) {
    (void)address;
    Report *report = data;
    if (file && function) {
        say(report, "  at %s (%s:%d)", function, file, line);
        report->frames++;
    }
    return 0;
}

/* More than one where calls were inlined. False if there are none. */
static bool say_lines(Report *report, const void *address) {
    static struct backtrace_state *state;
    int before = report->frames;
    if (!state)
        state = backtrace_create_state(NULL, 1, ignore_error, NULL);
    if (state)
        backtrace_pcinfo(state, (uintptr_t)address, say_line, ignore_error, report);
    return report->frames > before;
}
#else
#define say_lines(report, address) false
#endif

/* Where there are no lines, a frame is an offset as addr2line takes it. */
static __attribute__((noinline)) void say_backtrace(Report *report) {
    void *frames[MAX_FRAMES];
    int count = backtrace(frames, MAX_FRAMES);
    for (int i = 1; i < count; i++) {
        const char *call = (const char *)frames[i] - 1; /* a frame has the address to return to */
        if (say_lines(report, call))
            continue;
        Dl_info module = {.dli_fname = ""};
        dladdr(call, &module);
        say(report, "  at %s (%s+%#tx)", module.dli_sname ?: "?", module.dli_fname,
            call - (const char *)module.dli_fbase);
    }
}

/* This process */

static const char *crash_name(int number) {
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        if (crashes[i].number == number)
            return crashes[i].name;
    return NULL;
}

bool death_is_crash(int signal_number) {
    return crash_name(signal_number);
}

static void describe_hang(Error *cause) {
    error_format(cause, "hung: it made no progress for %d s (--hang-timeout)", hung_seconds);
}

static void on_crash(int number, siginfo_t *info, void *context) {
    (void)context;
    static atomic_flag is_dying = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&is_dying))
        sleep(HANDLER_SECONDS); /* while another thread reports */
    bool is_sent = info->si_code <= 0 && info->si_pid != getpid();
    self.record->note.faulted = !is_sent;

    Error cause;
    if (hung_seconds)
        describe_hang(&cause);
    else if (is_sent)
        error_format(&cause, "killed: another process sent it signal %d", number);
    else if (info->si_code > 0)
        error_format(&cause, "crashed: %s, at address %p", crash_name(number), info->si_addr);
    else
        error_format(&cause, "crashed: %s", error_last_words ?: crash_name(number));
    Report report = begin_report(self.run_dir, self.role, self.record, cause.text, true);
    say_backtrace(&report);
    file_close(&report.fd);
    log_finish();

    /* For a core dump, and the true status. A container's first process ignores it. */
    sigset_t own;
    sigemptyset(&own);
    sigaddset(&own, number);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &own, NULL);
    raise(number);
    _exit(128 + number);
}

void death_prepare(const char *run_dir, Role role, Record *record) {
    static char stack[HANDLER_STACK_BYTES]; /* the fault may be an overflow of the usual one */
    self.run_dir = run_dir;
    self.role = role;
    self.record = record;
    backtrace((void *[1]){0}, 1); /* the first call loads the unwinder, which allocates */
    tzset();
    stack_t present;
    if (sigaltstack(NULL, &present) == 0 && (present.ss_flags & SS_DISABLE))
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    struct sigaction action = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        sigaction(crashes[i].number, &action, NULL);
    death_prune(self.run_dir);
}

void death_forget(void) {
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        signal(crashes[i].number, SIG_DFL);
    self.record = NULL;
}

void death_set_requests(const uint64_t *requests, int count) {
    REQUIRE(count <= MAX_BATCH);
    for (int i = 0; i < count; i++)
        self.record->note.requests[i] = requests[i];
    self.record->note.request_count = count;
}

void death_by_error(const Error *error) {
    self.record->note.faulted = true;
    Report report = begin_report(self.run_dir, self.role, self.record, error->text, true);
    if (self.record->note.request_count > 0) /* an error at start-up says it all */
        say_backtrace(&report);
    file_close(&report.fd);
}

void death_by_hanging(pthread_t thread, int seconds) {
    self.record->note.faulted = true;
    hung_seconds = seconds;
    pthread_kill(thread, SIGABRT);
    sleep(HANDLER_SECONDS);
    /* It is stuck in a driver, or on a log that nobody reads. */
    Error cause;
    describe_hang(&cause);
    begin_report(self.run_dir, self.role, self.record, cause.text, false);
    _exit(128 + SIGABRT);
}

/* Folders of reports */

static int64_t written_at(const char *path) {
    struct stat status;
    return stat(path, &status) ? 0 : file_time(&status);
}

static int by_age(const void *a, const void *b) {
    int64_t first = written_at(*(char *const *)a), second = written_at(*(char *const *)b);
    return (first > second) - (first < second);
}

static size_t count_paths(char **paths) {
    size_t count = 0;
    while (paths[count])
        count++;
    return count;
}

char **death_list(const char *folder) {
    Buffer names = file_glob(folder, REPORT_PREFIX "[a-z]*-" GLOB_HEX16 ".txt");
    char **paths = names_to_array(&names);
    qsort(paths, count_paths(paths), sizeof *paths, by_age);
    return paths;
}

void death_prune(const char *folder) {
    AUTO_FREE char **paths = death_list(folder);
    for (size_t i = 0, count = count_paths(paths); i + MAX_DEATH_REPORTS < count; i++)
        unlink(paths[i]);
}
