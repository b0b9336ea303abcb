#include "disk_tier.h"

#include <math.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/threads.h"
#include "base/version.h"
#include "cpu/cpu.h"
#include "service/liveness.h"
#include "service/timer.h"

enum { TICK_MS = 100, POLL_MS = 1000 };

typedef enum { JOB_QUEUED, JOB_RUNNING, JOB_DONE } JobStage;

typedef struct DiskJob {
    Tier *tier;
    Transfer *transfer;
    _Atomic JobStage stage;
    bool is_ended; /* for the lease manager; set under `pools_lock` */
    int restored;
    TAILQ_ENTRY(DiskJob) link;
} DiskJob;

struct Tier {
    LeaseManager *leases;
    const Model *model;
    DiskStore *store;
    TierTimes times;
    struct event *news;   /* also fires when there has been none for a tick */
    int news_fd;          /* counts jobs that are done */
    double awaited_since; /* by some lease, or NAN */

    pthread_t thread;
    _Atomic double progress_ms; /* the thread's last; infinity while it sleeps */

    /* The thread touches the pools only under this, and never holds it over I/O. So the loop can
     * take a job's pages back at once, whatever the disk does. */
    pthread_mutex_t pools_lock;

    /* Only the loop changes the list, so it reads it without the lock. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    TAILQ_HEAD(, DiskJob) jobs;
    bool is_closing;
};

/* The thread */

static IoOutcome move(void *context, PoolSpan span, void *piece, Error *error) {
    const DiskJob *job = context;
    Tier *tier = job->tier;
    IoOutcome outcome = IO_STOPPED;
    pthread_mutex_lock(&tier->pools_lock);
    if (!job->is_ended) {
        Backend *backend = tier->model->backend;
        char *device = (char *)tier->model->pools[span.pool].base + span.offset;
        if (job->transfer->is_restore)
            backend->write(backend, device, piece, span.bytes);
        bool ok = job->transfer->is_restore
                      ? backend->finish(backend, error)
                      : backend->read(backend, piece, device, span.bytes, error);
        outcome = ok ? IO_DONE : IO_FAILED;
    }
    pthread_mutex_unlock(&tier->pools_lock);
    tier->progress_ms = clock_ms();
    return outcome;
}

static DiskJob *first_queued(const Tier *tier) {
    DiskJob *job = TAILQ_FIRST(&tier->jobs);
    while (job && job->stage != JOB_QUEUED)
        job = TAILQ_NEXT(job, link);
    return job;
}

/* Sleeps for a while if there is no job. False when the thread is to end. */
static bool take_job(Tier *tier, DiskJob **job) {
    pthread_mutex_lock(&tier->lock);
    if (!tier->is_closing && !first_queued(tier)) {
        struct timespec until = clock_after(CLOCK_MONOTONIC, POLL_MS);
        tier->progress_ms = INFINITY;
        pthread_cond_clockwait(&tier->wake, &tier->lock, CLOCK_MONOTONIC, &until);
    }
    tier->progress_ms = clock_ms();
    *job = first_queued(tier);
    if (*job)
        (*job)->stage = JOB_RUNNING;
    bool goes_on = *job || !tier->is_closing;
    pthread_mutex_unlock(&tier->lock);
    return goes_on;
}

/* It has SIGXFSZ blocked, so a limit on file sizes only fails the write. */
static void *run_thread(void *argument) {
    Tier *tier = argument;
    AUTO_FREE void *piece = xmalloc(ENTRY_PIECE_BYTES);
    for (DiskJob *job; take_job(tier, &job);) {
        if (!job) {
            store_poll(tier->store);
            continue;
        }
        const Mover mover = {move, job, piece};
        if (job->transfer->is_restore)
            job->restored = store_restore(tier->store, job->transfer, &mover);
        else
            store_save(tier->store, job->transfer, &mover);
        job->stage = JOB_DONE;
        eventfd_write(tier->news_fd, 1);
    }
    return NULL;
}

/* The loop */

static bool is_stuck(const Tier *tier) {
    return clock_ms() - tier->progress_ms > tier->times.patience_ms;
}

static int match(void *context, Prefix prefix, int count) {
    Tier *tier = context;
    return is_stuck(tier) ? 0 : store_match(tier->store, prefix, count);
}

static void begin(void *context, Transfer *transfer) {
    Tier *tier = context;
    DiskJob *job = xcalloc(1, sizeof *job);
    job->tier = tier;
    job->transfer = transfer;
    pthread_mutex_lock(&tier->lock);
    TAILQ_INSERT_TAIL(&tier->jobs, job, link);
    pthread_cond_signal(&tier->wake);
    pthread_mutex_unlock(&tier->lock);
}

/* Whatever its stage. One that is running stays in the list until the thread is done with it. */
static void end_job(Tier *tier, DiskJob *job) {
    pthread_mutex_lock(&tier->lock);
    JobStage stage = job->stage;
    if (stage != JOB_RUNNING)
        TAILQ_REMOVE(&tier->jobs, job, link);
    pthread_mutex_unlock(&tier->lock);
    if (!job->is_ended) {
        if (stage == JOB_RUNNING) {
            pthread_mutex_lock(&tier->pools_lock);
            job->is_ended = true;
            pthread_mutex_unlock(&tier->pools_lock);
        }
        leases_set_time(tier->leases, clock_ms());
        leases_end_transfer(tier->leases, job->transfer, stage == JOB_DONE ? job->restored : 0);
    }
    if (stage != JOB_RUNNING) {
        transfer_free(job->transfer);
        free(job);
    }
}

static void end_done_jobs(Tier *tier) {
    eventfd_t ignored;
    eventfd_read(tier->news_fd, &ignored);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): removal does update the list head */
    for (DiskJob *job; (job = TAILQ_FIRST(&tier->jobs)) && job->stage == JOB_DONE;)
        end_job(tier, job);
}

/* Gives how many. */
static int give_up_jobs(Tier *tier, bool restores_too) {
    int count = 0;
    for (DiskJob *job = TAILQ_FIRST(&tier->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!job->is_ended && (restores_too || !job->transfer->is_restore)) {
            end_job(tier, job);
            count++;
        }
    }
    return count;
}

static void keep_deadlines(Tier *tier) {
    double now = clock_ms();
    if (!leases_awaits_disk(tier->leases))
        tier->awaited_since = NAN;
    else if (isnan(tier->awaited_since))
        tier->awaited_since = now;
    bool stuck = is_stuck(tier), is_overdue = now - tier->awaited_since > tier->times.patience_ms;
    if (!stuck && !is_overdue)
        return;
    tier->awaited_since = NAN;
    for (int count = give_up_jobs(tier, stuck); count > 0; count--)
        store_count_failure(tier->store, stuck ? "gave up a transfer, as the disk doesn't answer"
                                               : "gave up a save, as the disk is too slow");
}

/* Idle prefixes go one at a time, so that what a lease waits for is never behind many. */
static void attend(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Tier *tier = argument;
    end_done_jobs(tier);
    keep_deadlines(tier);
    if (TAILQ_EMPTY(&tier->jobs) && !is_stuck(tier))
        leases_save_idle(tier->leases, clock_ms() - tier->times.idle_ms);
}

Tier *tier_open(struct event_base *events, LeaseManager *leases, const Model *model,
                DiskStore *store, TierTimes times) {
    Tier *tier = xmalloc(sizeof *tier);
    *tier = (Tier){.leases = leases,
                   .model = model,
                   .store = store,
                   .times = times,
                   .news_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                   .awaited_since = NAN,
                   .progress_ms = INFINITY,
                   .pools_lock = PTHREAD_MUTEX_INITIALIZER,
                   .lock = PTHREAD_MUTEX_INITIALIZER,
                   .wake = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&tier->jobs);
    REQUIRE(tier->news_fd >= 0);
    tier->news = event_new(events, tier->news_fd, EV_READ | EV_PERSIST, attend, tier);
    timer_start(tier->news, TICK_MS);
    REQUIRE(thread_start(&tier->thread, run_thread, tier));
    leases_use_disk(leases, &(Disk){match, begin, tier});
    return tier;
}

void tier_report(Tier *tier, CacheVitals *vitals) {
    store_report(tier->store, vitals);
}

static void save_all(Tier *tier) {
    double deadline = clock_ms() + tier->times.stop_ms;
    leases_wind_up(tier->leases);
    store_lift_rate(tier->store);
    while (!TAILQ_EMPTY(&tier->jobs) || leases_save_idle(tier->leases, INFINITY)) {
        if (clock_ms() > deadline || is_stuck(tier)) {
            log_warning("disk cache: ran out of time, and left the older prefixes unsaved");
            give_up_jobs(tier, true);
            return;
        }
        watchdog_note_progress();
        poll(&(struct pollfd){.fd = tier->news_fd, .events = POLLIN}, 1, TICK_MS);
        end_done_jobs(tier);
    }
}

void tier_close(Tier *tier) {
    if (!tier)
        return;
    event_free(tier->news);
    save_all(tier);
    pthread_mutex_lock(&tier->lock);
    tier->is_closing = true;
    pthread_cond_signal(&tier->wake);
    pthread_mutex_unlock(&tier->lock);

    struct timespec until = clock_after(CLOCK_REALTIME, POLL_MS);
    if (pthread_timedjoin_np(tier->thread, NULL, &until) != 0) {
        pthread_detach(tier->thread); /* it keeps the tier and the store, but not the pools */
        return;
    }
    end_done_jobs(tier);
    store_close(tier->store);
    close(tier->news_fd);
    free(tier);
}

/* The model's identity: all that decides the bytes of a page or a snapshot, but for the ids */

/* Before the weights are loaded, so that the gaps between them are the same in every run. */
static void clear_weights(const Model *model) {
    Backend *backend = model->backend;
    if (backend->is_host)
        return; /* its pools begin as zeros */
    char *weights = model->pools[POOL_WEIGHTS].base, zeros[256] = {0};
    size_t bytes = model->plan.weight_bytes;
    backend->write(backend, weights, zeros, MIN(bytes, sizeof zeros));
    for (size_t done = sizeof zeros; done < bytes; done *= 2)
        backend->copy(backend, weights + done, weights, MIN(done, bytes - done));
}

static bool add_weights(const Model *model, Digest *identity, Error *error) {
    enum { PIECE_BYTES = 1 << 20 };
    Backend *backend = model->backend;
    const char *weights = model->pools[POOL_WEIGHTS].base;
    AUTO_FREE char *piece = xmalloc(PIECE_BYTES);
    for (size_t done = 0; done < model->plan.weight_bytes; done += PIECE_BYTES) {
        size_t bytes = MIN(PIECE_BYTES, model->plan.weight_bytes - done);
        if (!backend->is_host && !backend->read(backend, piece, weights + done, bytes, error))
            return false;
        XXH128_hash_t sum = XXH3_128bits(backend->is_host ? weights + done : piece, bytes);
        *identity = digest_of(*identity, &sum, sizeof sum);
    }
    return true;
}

/* Reads the whole weight pool. A checkpoint is thus known by what it loads as, whatever its files'
 * names and times, and whatever format it was converted to. */
static bool identity_of(const Model *model, const Options *options, Digest *identity,
                        Error *error) {
    const Backend *backend = model->backend;
    AUTO(buffer_free) Buffer settings = {0};
    buffer_printf(&settings, "%s, %s, ", coppice_build, backend->name);
    if (backend->is_host) /* its bits depend on its kernel set, and not on its threads */
        buffer_add_text(&settings, strcmp(options->cpu_kernels, "auto") ? options->cpu_kernels
                                                                        : cpu_kernel_names(0));
    else
        buffer_printf(&settings, "%s, CUDA %d, activations %d", backend->description,
                      backend->gpu.runtime_version, (int)options->activations);
    /* Whole, so that no field can be forgotten. Where the compiler can't clear the padding, stray
     * bytes in it could only cause misses. */
    AUTO_FREE ModelPlan *plan = xmemdup(&model->plan, sizeof *plan);
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(plan);
#endif
    *identity =
        digest_of(digest_of((Digest){0}, settings.data, settings.length), plan, sizeof *plan);
    return add_weights(model, identity, error);
}

/* From the options */

enum { IDLE_MS = 5000, PATIENCE_MS = 5000, LEAST_STOP_SECONDS = 3, MOST_STOP_SECONDS = 10 };

/* Or the cache's size, if that is more. It would take a 600 TBW drive four years to wear out. */
static const uint64_t BYTES_PER_HOUR = 16ULL << 30;

static bool is_wanted(const Options *options) {
    return options->disk_cache && options->prefix_cache == SWITCH_ON;
}

bool tier_prepare(const Model *model, const Options *options, Error *error) {
    if (!is_wanted(options)) {
        if (options->disk_cache)
            log_warning("--disk-cache does nothing with --prefix-cache off");
        return true;
    }
    clear_weights(model);
    return store_prepare(options->disk_cache, error);
}

static void log_store(DiskStore *store, const StoreConfig *config) {
    const double mib = 1 << 20;
    CacheVitals vitals;
    store_report(store, &vitals);
    log_info("disk cache in %s: %.0f of %.0f MiB used", config->path,
             (double)vitals.disk_bytes / mib, (double)config->most_bytes / mib);
    size_t least = config->page_bytes + config->slot_bytes;
    if (config->most_bytes <= least)
        log_warning("--disk-cache-size holds nothing: this model's shortest prefix takes %.2f MiB",
                    (double)least / mib);
}

bool tier_start(struct event_base *events, LeaseManager *leases, const Model *model,
                const Options *options, ImageIds *images, Tier **tier, Error *error) {
    *tier = NULL;
    if (!is_wanted(options))
        return true;
    KvPool kv = model_kv(model);
    StoreConfig config = {.path = options->disk_cache,
                          .images = images,
                          .most_bytes = options->disk_cache_size,
                          .bytes_per_hour = MAX(BYTES_PER_HOUR, options->disk_cache_size),
                          .page_bytes = kv_page_bytes(&kv),
                          .slot_bytes =
                              model->plan.delta_layers ? model_states(model).slot_bytes : 0};
    if (!identity_of(model, options, &config.identity, error))
        return false;
    DiskStore *store = store_open(&config);
    log_store(store, &config);
    int stop_seconds = MAX(LEAST_STOP_SECONDS, MIN(options->drain_timeout, MOST_STOP_SECONDS));
    *tier = tier_open(events, leases, model, store,
                      (TierTimes){IDLE_MS, PATIENCE_MS, 1000 * stop_seconds});
    return true;
}
