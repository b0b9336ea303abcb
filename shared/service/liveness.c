#include "service/liveness.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arguments.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/threads.h"
#include "service/death.h"
#include "service/models.h"

enum { NAP_MS = 250 };            /* of the watchdog */
enum { BUSY_MS = 10 };            /* of CPU time in a nap; idle threads use less */
enum { FAILURE_KEPT_MS = 10000 }; /* for locks_read_last() */
enum { POOLS_POLL_MS = 10, POOLS_NOTICE_MS = 1000 };

const char *role_name(Role role) {
    static const char *const names[] = {"gateway", "tokenizer", "cache", "prefill", "decode"};
    return (size_t)role < COUNT_OF(names) ? names[role] : "unknown";
}

bool role_parse(const char *name, size_t length, Role *role, Error *error) {
    Suggestion meant = {.typed = name, .length = length};
    for (*role = _Role_MIN; *role <= _Role_MAX; ++*role) {
        if (strncmp(name, role_name(*role), length) == 0 && !role_name(*role)[length])
            return true;
        suggestion_offer(&meant, role_name(*role));
    }
    if (meant.best)
        return error_set(error, "'%.*s' is no role; did you mean %s?", (int)length, name,
                         meant.best);
    return error_set(error, "'%.*s' is no role: gateway, tokenizer, cache, prefill or decode",
                     (int)length, name);
}

/* The lock */

static FilePath lock_path(const char *run_dir, Role role, uint64_t boot_id) {
    return role_is_single(role)
               ? file_path("%s/%s.lock", run_dir, role_name(role))
               : file_path("%s/%s-%016" PRIx64 ".lock", run_dir, role_name(role), boot_id);
}

uint64_t locks_container(void) {
    struct stat status;
    return stat("/proc/self/ns/mnt", &status) == 0 ? status.st_ino : 0;
}

/* These locks belong to the open file, and can be tested without being taken. */
static int open_locked(const char *path) {
    for (;;) {
        int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (fd < 0)
            return -1;
        struct stat status;
        bool ok = fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0 &&
                  fstat(fd, &status) == 0;
        if (ok && status.st_nlink > 0) /* or else its last holder has just removed it */
            return fd;
        close(fd);
        if (!ok)
            return -1;
    }
}

bool lock_take(Lock *lock, const char *run_dir, Role role, uint64_t boot_id,
               const Identity *identity, Error *error) {
    lock->path = lock_path(run_dir, role, boot_id);
    int fd = lock->fd = open_locked(lock->path.text);
    Record first = {boot_id,        locks_container(),   getpid(),
                    PHASE_STARTING, (int64_t)clock_ms(), .identity = *identity};
    lock->record = fd >= 0 && pwrite(fd, &first, sizeof first, 0) == sizeof first
                       ? mmap(NULL, sizeof first, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                       : MAP_FAILED;
    if (lock->record != MAP_FAILED)
        return true;
    if (fd < 0 && errno == EAGAIN)
        error_format(error, "another %s is running in %s; give each server its own --run-dir",
                     role_name(role), run_dir);
    else
        error_format(error, "can't write %s: %s", lock->path.text, strerror(errno));
    file_close(&lock->fd);
    return false;
}

void lock_give(Lock *lock) {
    if (!lock->record->note.faulted)
        unlink(lock->path.text);
    munmap(lock->record, sizeof *lock->record);
    close(lock->fd);
}

/* The pulse */

static struct {
    pthread_t thread, watched;
    int timeout_seconds, stop;
    Record *record;
    atomic_uint notes; /* of progress */
    atomic_bool trusts_cpu_time;
} watchdog;

void watchdog_note_progress(void) {
    atomic_fetch_add_explicit(&watchdog.notes, 1, memory_order_relaxed);
}

void watchdog_trust_cpu_time(bool trusts) {
    watchdog.trusts_cpu_time = trusts;
    watchdog_note_progress();
}

static void *watch(void *unused) {
    (void)unused;
    int idle_naps = 0, most_naps = watchdog.timeout_seconds * (1000 / NAP_MS);
    double last_cpu_ms = 0;
    unsigned last_progress = 0;
    while (poll(&(struct pollfd){watchdog.stop, POLLIN, 0}, 1, NAP_MS) <= 0) {
        double cpu_ms = clock_cpu_ms();
        if (watchdog.trusts_cpu_time && cpu_ms - last_cpu_ms >= BUSY_MS)
            watchdog_note_progress();
        unsigned progress = watchdog.notes + threads_jobs_done();
        idle_naps = progress == last_progress ? idle_naps + 1 : 0;
        last_cpu_ms = cpu_ms, last_progress = progress;
        if (idle_naps <= most_naps / 4)
            watchdog.record->pulse_ms = (int64_t)clock_ms();
        if (idle_naps > most_naps)
            death_by_hanging(watchdog.watched, watchdog.timeout_seconds);
    }
    return NULL;
}

void watchdog_start(int timeout_seconds, Record *record) {
    watchdog.watched = pthread_self();
    watchdog.timeout_seconds = timeout_seconds;
    watchdog.record = record;
    watchdog.stop = eventfd(0, EFD_CLOEXEC);
    watchdog_trust_cpu_time(true);
    REQUIRE(watchdog.stop >= 0 && thread_start(&watchdog.thread, watch, NULL));
}

void watchdog_stop(void) {
    REQUIRE(eventfd_write(watchdog.stop, 1) == 0);
    pthread_join(watchdog.thread, NULL);
    close(watchdog.stop);
}

/* Reading both */

static bool is_held(int fd) {
    struct flock lock = {.l_type = F_WRLCK};
    return fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

static int open_to_read(const char *path) {
    return open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
}

int locks_open(const char *run_dir, Role role, uint64_t boot_id) {
    return open_to_read(lock_path(run_dir, role, boot_id).text);
}

static Holder read_holder(const char *run_dir, Role role, uint64_t boot_id) {
    Holder holder = {.role = role};
    int fd = locks_open(run_dir, role, boot_id);
    if (fd < 0) { /* being out of descriptors proves no death */
        holder.presence = errno == ENOENT ? PRESENCE_STOPPED : PRESENCE_LIVE;
        return holder;
    }
    bool held = is_held(fd); /* first, so that the record of one that is dead is its last */
    bool has_pulse =
        pread(fd, &holder.record, sizeof holder.record, 0) >= (ssize_t)offsetof(Record, note);
    struct stat status;
    if (!held)
        holder.presence =
            fstat(fd, &status) == 0 && !status.st_nlink ? PRESENCE_STOPPED : PRESENCE_DEAD;
    else if (has_pulse && clock_ms() - (double)holder.record.pulse_ms > SILENCE_MS)
        holder.presence = PRESENCE_SILENT;
    close(fd);
    return holder;
}

Holder locks_look(const char *run_dir, Role role, uint64_t boot_id) {
    Holder holder = read_holder(run_dir, role, boot_id);
    if (holder.record.boot_id && holder.record.boot_id != boot_id) /* its successor's */
        holder = (Holder){.role = role, .presence = PRESENCE_DEAD};
    holder.record.boot_id = boot_id;
    return holder;
}

/* Dead ones too. A file without a boot id is one that its holder has only just made. */
static Holder *read_folder(const char *run_dir, int *count) {
    AUTO(buffer_free) Buffer names = {0};
    Holder *holders = NULL;
    *count = file_list_folder(run_dir, &names) ? 0 : -1;
    FOR_EACH_NAME(name, &names) {
        size_t stem = strcspn(name, "-.");
        Role role;
        if (!role_parse(name, stem, &role, &(Error){0}))
            continue;
        uint64_t boot_id = name[stem] == '-' ? strtoull(name + stem + 1, NULL, 16) : 0;
        if (strcmp(basename(lock_path(run_dir, role, boot_id).text), name) == 0) {
            holders = xrealloc(holders, (*count + 1) * sizeof *holders);
            holders[(*count)++] = read_holder(run_dir, role, boot_id);
        }
    }
    return holders;
}

Holder *locks_list(const char *run_dir, int *count) {
    Holder *holders = read_folder(run_dir, count);
    int kept = 0;
    for (int i = 0; i < *count; i++)
        if (holder_is_alive(&holders[i]))
            holders[kept++] = holders[i];
    *count = MIN(*count, kept);
    return holders;
}

Holder *locks_list_all(const char *server_dir, int *count) {
    Holder *all = locks_list(server_dir, count);
    for (int model = 0; model < MAX_MODELS && *count >= 0; model++) {
        int more;
        AUTO_FREE Holder *holders = locks_list(model_run_dir(server_dir, model).text, &more);
        for (int i = 0; i < more; i++) {
            if (holders[i].role != ROLE_GATEWAY) {
                all = xrealloc(all, (*count + 1) * sizeof *all);
                all[(*count)++] = holders[i];
            }
        }
    }
    return all;
}

Record locks_read_last(const char *run_dir, Role role, int pid) {
    int count;
    AUTO_FREE Holder *holders = read_folder(run_dir, &count);
    Record last = {0};
    for (int i = 0; i < count; i++)
        if (holders[i].role == role && holders[i].presence == PRESENCE_DEAD &&
            holders[i].record.pid == pid)
            last = holders[i].record;
    return last;
}

void locks_tidy(const char *run_dir) {
    int count;
    AUTO_FREE Holder *holders = read_folder(run_dir, &count);
    for (int i = 0; i < count; i++) {
        const Holder *holder = &holders[i];
        bool is_news = *holder->record.failure.text &&
                       clock_ms() - (double)holder->record.pulse_ms < FAILURE_KEPT_MS;
        if (holder->presence == PRESENCE_DEAD && !role_is_single(holder->role) && !is_news)
            unlink(lock_path(run_dir, holder->role, holder->record.boot_id).text);
    }
}

bool locks_is_held(const char *path) {
    AUTO(file_close) int fd = open_to_read(path);
    return fd < 0 ? errno != ENOENT : is_held(fd);
}

bool locks_has_single(const char *run_dir, Role role) {
    REQUIRE(role_is_single(role));
    return locks_is_held(lock_path(run_dir, role, 0).text);
}

bool locks_is_supervised(const char *run_dir) {
    AUTO(file_close) int fd = open(run_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0;
}

static bool may_have_pools(const char *run_dir) {
    int count;
    AUTO_FREE Holder *holders = locks_list(run_dir, &count);
    bool may = count < 0;
    for (int i = 0; i < count; i++) /* a record that can't be read has no boot id */
        may |= role_is_worker(holders[i].role) &&
               (holders[i].record.has_pools || !holders[i].record.boot_id);
    return may;
}

bool locks_wait_for_workers(const char *run_dir, double deadline) {
    while (may_have_pools(run_dir)) {
        if (clock_ms() > deadline)
            return false;
        watchdog_note_progress();
        usleep(POOLS_POLL_MS * 1000);
    }
    return true;
}

void locks_wait_for_pools(const char *run_dir) {
    if (locks_wait_for_workers(run_dir, clock_ms() + POOLS_NOTICE_MS))
        return;
    log_warning("waiting for a worker that still has the last cache's memory; if it is paused, "
                "resume it or kill it");
    locks_wait_for_workers(run_dir, INFINITY);
}
