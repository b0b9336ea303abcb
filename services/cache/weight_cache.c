/* An entry is named MODEL-KEY.weights, and holds the pool and then its checksum. MODEL stands for a
 * checkpoint's path and formats, and KEY for all else that decides the pool's bytes. So an entry of
 * the same MODEL and another KEY is stale. An entry gets its name only once it is whole, and is
 * never written again; its time is that of its last use. */
#include "weight_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <math.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include "backend/host.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/threads.h"
#include "base/version.h"
#include "checkpoint/hub_cache.h"
#include "cpu/cpu.h"
#include "service/liveness.h"

enum { PIECE_BYTES = 4 << 20, PIECES_AT_ONCE = 64, MODEL_DIGITS = 16, STOP_MS = 3000 };
enum { LEAST_BYTES = 200 << 20 }; /* for `auto`: less is converted in a moment */

#define ENTRIES GLOB_HEX16 "-" GLOB_HEX16 ".weights"

struct WeightCache {
    Model *model;
    const Checkpoint *checkpoint;
    const Options *options;
    char *source;
    FilePath folder, path;
    size_t bytes; /* of the pool */
    uint64_t key;

    pthread_t saver;
    bool has_saver;
    _Atomic double give_up_at;
};

/* Names */

static uint64_t mix(uint64_t digest, const void *data, size_t bytes) {
    return XXH3_64bits_withSeed(data, bytes, digest);
}

static uint64_t mix_text(uint64_t digest, const char *text) {
    return mix(digest, text, strlen(text));
}

/* A file's bytes can't change without its time of change, which no program can set. Its ends tell
 * files apart where an image or a file system keeps no such time. */
static uint64_t mix_file(uint64_t digest, int fd) {
    enum { END_BYTES = 4096 };
    struct stat status = {0};
    char ends[2][END_BYTES] = {0};
    bool is_read = fstat(fd, &status) == 0 && pread(fd, ends[0], END_BYTES, 0) >= 0 &&
                   pread(fd, ends[1], END_BYTES, MAX(status.st_size - END_BYTES, 0)) >= 0;
    int64_t stamp[] = {is_read,
                       (int64_t)status.st_ino,
                       status.st_size,
                       file_time(&status),
                       status.st_ctim.tv_sec,
                       status.st_ctim.tv_nsec};
    return mix(mix(digest, stamp, sizeof stamp), ends, sizeof ends);
}

static uint64_t mix_container(uint64_t digest, const Container *container) {
    for (size_t i = 0; container && i < container->tensors.shard_count; i++)
        digest = mix_file(digest, container->tensors.shards[i].fd);
    return digest;
}

static uint64_t model_digest(const WeightCache *cache) {
    uint64_t digest = mix_text(mix_text(0, cache->source), cache->model->backend->name);
    for (int i = 0; i < cache->checkpoint->recipe_count; i++) {
        const Weight *w = &cache->checkpoint->recipes[i].weight;
        int layout[] = {(int)w->format, w->rows, w->columns, w->experts};
        digest = mix(digest, layout, sizeof layout);
    }
    return digest;
}

static uint64_t key_digest(const WeightCache *cache) {
    const Backend *backend = cache->model->backend;
    const char *kernels = cache->options->cpu_kernels;
    const char *device = !backend->is_host         ? backend->description
                         : strcmp(kernels, "auto") ? kernels
                                                   : cpu_kernel_names(0);
    uint64_t digest = mix_text(mix_text(cache->bytes, coppice_build), device);
    const ModelConfig *config = &cache->checkpoint->plan.config;
    for (size_t i = 0; i < COUNT_OF(config->ropes); i++)
        digest = mix(digest, config->ropes[i].frequencies, sizeof config->ropes[i].frequencies);
    digest = mix_container(digest, cache->checkpoint->container);
    digest = mix_container(digest, cache->checkpoint->mmproj);
    AUTO(buffer_free) Buffer configs = file_glob(cache->source, "*config*.json");
    FOR_EACH_NAME(path, &configs) {
        AUTO(file_close) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        digest = mix_file(digest, fd);
    }
    return digest;
}

static bool is_automatic(const Options *options) {
    return strcmp(options->weight_cache, "auto") == 0;
}

WeightCache *weight_cache_open(Model *model, const Checkpoint *checkpoint, const char *source,
                               const Options *options) {
    size_t bytes = model->plan.weight_bytes;
    if (!checkpoint->container || strcmp(options->weight_cache, "off") == 0 ||
        (is_automatic(options) && bytes < LEAST_BYTES))
        return NULL;
    WeightCache *cache = xcalloc(1, sizeof *cache);
    *cache = (WeightCache){model,          checkpoint,
                           options,        realpath(source, NULL) ?: xstrdup(source),
                           .bytes = bytes, .give_up_at = INFINITY};
    cache->folder =
        is_automatic(options) ? weight_cache_folder() : file_path("%s", options->weight_cache);
    cache->key = key_digest(cache);
    cache->path = file_path("%s/%s%08" PRIx32 "-%016" PRIx64 ".weights", cache->folder.text,
                            weight_cache_prefix(cache->source).text, (uint32_t)model_digest(cache),
                            cache->key);
    return cache;
}

/* The checksum is a sum over pieces, so that threads can take them in any order. */

static size_t piece_bytes(const WeightCache *cache, size_t at) {
    return MIN(PIECE_BYTES, cache->bytes - at);
}

static uint64_t piece_digest(const WeightCache *cache, size_t at, const char *piece) {
    return mix_text(XXH3_64bits(piece, piece_bytes(cache, at)) + at, basename(cache->path.text));
}

/* Restoring */

typedef struct {
    const WeightCache *cache;
    char *weights;
    size_t first; /* byte of the pieces at hand */
    _Atomic uint64_t sum;
} Check;

/* A page that the disk can't give would be a signal if it were simply read. */
static void check_piece(void *context, int task, int thread) {
    (void)thread;
    Check *check = context;
    size_t at = check->first + (size_t)task * PIECE_BYTES;
    char *piece = check->weights + at;
    if (madvise(piece, piece_bytes(check->cache, at), MADV_POPULATE_READ) == 0 || errno != EFAULT)
        check->sum += piece_digest(check->cache, at, piece);
}

/* A GPU gets each run of pieces once it has been summed, while that is still in memory. */
static bool read_pieces(const WeightCache *cache, const Pool *file) {
    Backend *backend = cache->model->backend;
    char *pool = cache->model->pools[POOL_WEIGHTS].base;
    Check check = {cache, file->base, 0, 0};
    Threads *threads = threads_new(cache->options->threads);
    for (size_t bytes; check.first < cache->bytes; check.first += bytes) {
        bytes = MIN((size_t)PIECES_AT_ONCE * PIECE_BYTES, cache->bytes - check.first);
        threads_run(threads, (int)CEIL_DIV(bytes, PIECE_BYTES), check_piece, &check);
        if (backend->is_host)
            continue;
        backend->write(backend, pool + check.first, check.weights + check.first, bytes);
        /* A Jetson's GPU competes with the page cache. */
        madvise(check.weights + check.first, bytes, MADV_DONTNEED);
        posix_fadvise(file->handle.fd, 0, (off_t)(check.first + bytes), POSIX_FADV_DONTNEED);
    }
    threads_free(threads);
    uint64_t sum;
    return pread(file->handle.fd, &sum, sizeof sum, (off_t)cache->bytes) == sizeof sum &&
           sum == check.sum && backend->finish(backend, &(Error){0});
}

bool weight_cache_restore(WeightCache *cache) {
    int fd = cache ? open(cache->path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW) : -1;
    if (fd < 0)
        return false;
    struct stat status;
    bool is_ours = fstat(fd, &status) == 0 && status.st_uid == geteuid();
    bool is_whole = is_ours && (size_t)status.st_size == cache->bytes + sizeof(uint64_t);
    Pool file = {0}, *pool = &cache->model->pools[POOL_WEIGHTS];
    if (!is_whole)
        close(fd);
    else if (!host_pool_attach(NULL, &(PoolHandle){POOL_HOST, cache->bytes, fd, {0}}, &file,
                               &(Error){0}))
        return false;
    bool ok = is_whole && read_pieces(cache, &file);
    if (ok) {
        futimens(fd, NULL);
    } else if (is_ours) {
        log_warning("weight cache: dropped %s, which is damaged", cache->path.text);
        unlink(cache->path.text);
    }
    bool replaces = ok && cache->model->backend->is_host;
    host_pool_release(NULL, replaces ? pool : &file);
    if (replaces)
        *pool = file;
    return ok;
}

/* Saving */

static bool fail(const WeightCache *cache, Error *error) {
    return error_set(error, "%s: %s", cache->folder.text, strerror(errno));
}

/* Drops this model's stale entries. Gives the bytes of the rest, and the least recently used. */
static uint64_t tidy(const WeightCache *cache, FilePath *oldest) {
    AUTO(buffer_free) Buffer paths = file_glob(cache->folder.text, ENTRIES);
    uint64_t total = 0;
    int64_t oldest_time = INT64_MAX;
    FOR_EACH_NAME(path, &paths) {
        struct stat status;
        bool is_stale = strncmp(basename(path), basename(cache->path.text), MODEL_DIGITS) == 0;
        if ((is_stale && unlink(path) == 0) || lstat(path, &status) != 0)
            continue;
        total += (uint64_t)status.st_size;
        if (file_time(&status) < oldest_time) {
            oldest_time = file_time(&status);
            *oldest = file_path("%s", path);
        }
    }
    return total;
}

/* The cache takes no more than its size, nor than half of what would be free without it. */
static bool make_room(const WeightCache *cache, int folder, Error *error) {
    FilePath oldest;
    uint64_t held = tidy(cache, &oldest), bytes = cache->bytes + sizeof(uint64_t);
    struct statfs disk;
    if (fstatfs(folder, &disk) != 0)
        return fail(cache, error);
    if (disk.f_type == TMPFS_MAGIC && is_automatic(cache->options))
        return error_set(error, "%s is in memory", cache->folder.text);
    if (bytes > cache->options->weight_cache_size)
        return error_set(error, "they are larger than --weight-cache-size");
    uint64_t most = (disk.f_bavail * (uint64_t)disk.f_frsize + held) / 2;
    if (bytes > most)
        return error_set(error, "they would take over half of the free space in %s",
                         cache->folder.text);
    for (; held + bytes > MIN(most, cache->options->weight_cache_size); held = tidy(cache, &oldest))
        if (unlink(oldest.text) != 0)
            return fail(cache, error);
    return true;
}

static bool write_all(const WeightCache *cache, int fd, const void *data, size_t bytes,
                      Error *error) {
    for (ssize_t done; bytes; bytes -= (size_t)done, data = (const char *)data + done)
        if ((done = write(fd, data, bytes)) < 0)
            return fail(cache, error);
    return true;
}

/* It waits for nothing to reach the disk: what a power cut spoils fails the checksum. */
static bool write_pieces(const WeightCache *cache, int fd, Error *error) {
    Backend *backend = cache->model->backend;
    const char *pool = cache->model->pools[POOL_WEIGHTS].base;
    AUTO_FREE char *copy = backend->is_host ? NULL : xmalloc(PIECE_BYTES);
    uint64_t sum = 0;
    for (size_t at = 0; at < cache->bytes; at += PIECE_BYTES) {
        if (clock_ms() > cache->give_up_at)
            return error_set(error, "the server is stopping");
        size_t bytes = piece_bytes(cache, at);
        if ((copy && !backend->read(backend, copy, pool + at, bytes, error)) ||
            !write_all(cache, fd, copy ?: pool + at, bytes, error))
            return false;
        sum += piece_digest(cache, at, copy ?: pool + at);
        if (copy)
            watchdog_note_progress();
    }
    return write_all(cache, fd, &sum, sizeof sum, error);
}

/* Servers that share the folder save one at a time, so that it stays within its size. */
static bool lock_folder(const WeightCache *cache, int folder, Error *error) {
    while (flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (!cache->model->backend->is_host || clock_ms() > cache->give_up_at)
            return error_set(error, "another server is saving in %s", cache->folder.text);
        usleep(20000);
    }
    return true;
}

/* The file has no name until it is whole, so a crash leaves nothing behind. */
static bool write_entry(const WeightCache *cache, Error *error) {
    if (!file_make_folders(cache->folder.text, 0700, error))
        return false;
    AUTO(file_close) int folder = open(cache->folder.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    AUTO(file_close) int fd = open(cache->folder.text, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    if (folder < 0 || fd < 0)
        return fail(cache, error);
    if (!lock_folder(cache, folder, error) || !make_room(cache, folder, error) ||
        !write_pieces(cache, fd, error))
        return false;
    if (!cache->model->backend->is_host)
        posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    return linkat(AT_FDCWD, file_path("/proc/self/fd/%d", fd).text, AT_FDCWD, cache->path.text,
                  AT_SYMLINK_FOLLOW) == 0 ||
           fail(cache, error);
}

static void *save(void *argument) {
    const WeightCache *cache = argument;
    Error error;
    if (write_entry(cache, &error))
        log_info("kept the weights for the next start, in %s", cache->path.text);
    else
        log_write(is_automatic(cache->options) ? LOG_INFO : LOG_WARNING,
                  "can't keep the weights for the next start: %s", error.text);
    return NULL;
}

/* A GPU's backend is for one thread. */
void weight_cache_save(WeightCache *cache) {
    if (!cache || key_digest(cache) != cache->key) /* the files changed while they were read */
        return;
    cache->has_saver = cache->model->backend->is_host && thread_start(&cache->saver, save, cache);
    if (!cache->has_saver)
        save(cache);
}

void weight_cache_close(WeightCache *cache) {
    if (!cache)
        return;
    cache->give_up_at = clock_ms() + STOP_MS;
    if (cache->has_saver)
        pthread_join(cache->saver, NULL);
    free(cache->source);
    free(cache);
}
