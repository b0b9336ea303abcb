#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

enum { BLOCK_BYTES = 4096, RESERVED_BYTES = 64 << 20, LOCK_TRIES = 200, LOCK_NAP_US = 10000 };
enum { WARNING_GAP_MS = 60000, MS_PER_HOUR = 3600000 };
enum { RECENT_STATES = 2 }; /* of a conversation's earlier ones, that keep their place in line */

typedef struct {
    EntryName name;
    uint64_t bytes; /* in whole blocks */
    int64_t stamp;
} CatalogEntry;

/* What the folder held at one time, of every model. */
typedef struct {
    CatalogEntry *entries;
    size_t count;
    uint64_t bytes;
    int64_t changed; /* the folder's own time */
} Catalog;

struct DiskStore {
    StoreConfig config;
    FilePath path;
    int64_t stamp_base;             /* the stamp of clock_ms() = 0 */
    double allowance, allowance_ms; /* bytes that may be written, and as of when */
    _Atomic double warned_ms;
    _Atomic bool rate_is_lifted;
    _Atomic uint64_t saved_tokens, restored_tokens, errors;

    pthread_mutex_t lock; /* to replace the catalog, and for other threads to read it */
    Catalog catalog;      /* in the order of the names */
};

static bool is_hybrid(const DiskStore *store) {
    return store->config.slot_bytes > 0;
}

/* A full disk fails every save, so most go to the debug log. */
static void warn(DiskStore *store, const char *text) {
    bool is_due = clock_ms() - store->warned_ms >= WARNING_GAP_MS;
    log_write(is_due ? LOG_WARNING : LOG_DEBUG, "disk cache: %s", text);
    if (is_due)
        store->warned_ms = clock_ms();
}

void store_count_failure(DiskStore *store, const char *text) {
    store->errors++;
    warn(store, text);
}

/* The folder */

/* A descriptor of the folder, which is made if need be; or -1, with errno set. */
static int open_folder(const char *path, Error *error) {
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, folder = open(path, flags);
    if (folder < 0 && errno == ENOENT) {
        file_make_folders(path, 0700, error); /* for the parents; mkdir gives the cause */
        if (mkdir(path, 0700) == 0 || errno == EEXIST)
            folder = open(path, flags);
    }
    struct stat status = {0};
    int cause = folder < 0 || fstat(folder, &status) != 0 ? errno : 0;
    if (cause) {
        error_format(error, "can't use the folder %s: %s", path, strerror(cause));
    } else if (status.st_uid != geteuid()) {
        cause = EPERM;
        error_format(error, "the folder %s belongs to another user", path);
    } else if (status.st_mode & 077) {
        fchmod(folder, 0700); /* where the file system has modes */
    }
    if (cause && folder >= 0)
        close(folder);
    errno = cause;
    return cause ? -1 : folder;
}

static int open_or_complain(DiskStore *store) {
    Error error;
    int folder = open_folder(store->path.text, &error);
    if (folder < 0)
        store_count_failure(store, error.text);
    return folder;
}

/* Servers that share a folder change it one at a time. False if another has kept it for seconds.
 * Closing the descriptor unlocks it. */
static bool lock_folder(int folder) {
    for (int i = 0; i < LOCK_TRIES; i++) {
        if (flock(folder, LOCK_EX | LOCK_NB) == 0) {
            unlinkat(folder, PARTIAL_NAME, 0);
            return true;
        }
        usleep(LOCK_NAP_US);
    }
    return false;
}

static bool find_file(int folder, const char *name, struct stat *status) {
    return fstatat(folder, name, status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status->st_mode);
}

/* Ignores every file that is no entry. If it fails, errno is set and the catalog is empty. */
static bool list_folder(int folder, Catalog *catalog) {
    AUTO(buffer_free) Buffer names = {0};
    struct stat status;
    bool ok = fstat(folder, &status) == 0 && file_list_open_folder(folder, &names);
    *catalog = (Catalog){xcalloc(names.length / DIGEST_DIGITS, sizeof(CatalogEntry)),
                         .changed = ok ? file_time(&status) : 0};
    FOR_EACH_NAME(name, &names) {
        if (name_tokens(name) < 0 || !find_file(folder, name, &status))
            continue;
        CatalogEntry *entry = &catalog->entries[catalog->count++];
        memcpy(entry->name.text, name, strlen(name));
        entry->stamp = file_time(&status);
        entry->bytes = ROUND_UP((uint64_t)status.st_size, BLOCK_BYTES);
        catalog->bytes += entry->bytes;
    }
    return ok;
}

/* `folder` may be -1. */
static void update_catalog(DiskStore *store, int folder) {
    Catalog fresh, stale = store->catalog;
    list_folder(folder, &fresh);
    pthread_mutex_lock(&store->lock);
    store->catalog = fresh;
    pthread_mutex_unlock(&store->lock);
    free(stale.entries);
}

void store_poll(DiskStore *store) {
    struct stat status = {0};
    bool exists = stat(store->path.text, &status) == 0;
    if (file_time(&status) == store->catalog.changed)
        return;
    int folder = exists ? open_folder(store->path.text, &(Error){0}) : -1;
    update_catalog(store, folder);
    file_close(&folder);
}

/* What the file system could still give to entries, with some left for others. */
static uint64_t spare_bytes(int folder) {
    struct statvfs system;
    if (fstatvfs(folder, &system) != 0 || system.f_blocks == 0)
        return INT64_MAX; /* it doesn't tell, so a write will */
    uint64_t available = (uint64_t)system.f_bavail * system.f_frsize;
    return available - MIN(available, RESERVED_BYTES);
}

static int by_stamp(const void *a, const void *b) {
    int64_t first = ((const CatalogEntry *)a)->stamp, second = ((const CatalogEntry *)b)->stamp;
    return (first > second) - (first < second);
}

/* Removes the oldest entries, if that makes room for `bytes` more without taking one from `stamp`
 * on, or if `some_will_do`. Gives the room that this makes or would make. */
static uint64_t make_room(DiskStore *store, int folder, uint64_t bytes, int64_t stamp,
                          bool some_will_do) {
    Catalog listed;
    Error problem = {""};
    if (!list_folder(folder, &listed)) {
        error_format(&problem, "can't list the entries: %s", strerror(errno));
        store_count_failure(store, problem.text);
        free(listed.entries);
        return 0;
    }
    uint64_t limit = MIN(store->config.most_bytes, listed.bytes + spare_bytes(folder));
    uint64_t held = listed.bytes;
    size_t count = 0;
    qsort(listed.entries, listed.count, sizeof(CatalogEntry), by_stamp);
    while (held + bytes > limit && count < listed.count && listed.entries[count].stamp < stamp)
        held -= listed.entries[count++].bytes;
    uint64_t room = limit - MIN(limit, held);
    for (size_t i = 0; i < count && (room >= bytes || some_will_do); i++)
        unlinkat(folder, listed.entries[i].name.text, 0);
    free(listed.entries);
    if (room < bytes && limit < store->config.most_bytes) {
        error_format(&problem, "the disk that holds %s is full", store->path.text);
        store_count_failure(store, problem.text);
    } else if (!some_will_do && bytes > store->config.most_bytes) {
        warn(store, "skipped a prefix that is larger than --disk-cache-size");
    }
    return room;
}

/* A board with no battery boots in 1970, so stamps go on from the newest in the folder. */
static int64_t find_stamp_base(const Catalog *catalog) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t stamp = MAX(now.tv_sec, 1) * 1000000000LL + now.tv_nsec;
    for (size_t i = 0; i < catalog->count; i++)
        stamp = MAX(stamp, catalog->entries[i].stamp + 1000000);
    return stamp - (int64_t)(clock_ms() * 1e6);
}

bool store_prepare(const char *path, Error *error) {
    AUTO(file_close) int folder = open_folder(file_path("%s/" ENTRIES_FOLDER, path).text, error);
    return folder >= 0 || errno == ENOSPC || errno == EDQUOT || error_wrap(error, "--disk-cache");
}

DiskStore *store_open(const StoreConfig *config) {
    DiskStore *store = xmalloc(sizeof *store);
    *store = (DiskStore){.config = *config,
                         .path = file_path("%s/" ENTRIES_FOLDER, config->path),
                         .allowance = (double)config->bytes_per_hour,
                         .allowance_ms = clock_ms(),
                         .warned_ms = -INFINITY,
                         .lock = PTHREAD_MUTEX_INITIALIZER};
    int folder = open_or_complain(store);
    if (folder >= 0 && lock_folder(folder))
        make_room(store, folder, 0, INT64_MAX, true); /* the bound may be lower now */
    update_catalog(store, folder);
    file_close(&folder);
    store->stamp_base = find_stamp_base(&store->catalog);
    return store;
}

void store_close(DiskStore *store) {
    free(store->catalog.entries);
    free(store);
}

void store_report(DiskStore *store, CacheVitals *vitals) {
    pthread_mutex_lock(&store->lock);
    vitals->disk_bytes = store->catalog.bytes;
    pthread_mutex_unlock(&store->lock);
    vitals->disk_saved_tokens = store->saved_tokens;
    vitals->disk_restored_tokens = store->restored_tokens;
    vitals->disk_errors = store->errors;
}

/* Matching */

static Digest first_digest(const DiskStore *store, const char *salt) {
    return digest_of(store->config.identity, salt, strlen(salt));
}

static int by_name(const void *name, const void *entry) {
    return strcmp(name, ((const CatalogEntry *)entry)->name.text);
}

/* Follows the first `count` ids through the catalog. Gives the tokens in its unbroken run of pages,
 * and appends the positions of the states that those lead to, ascending. */
static int follow(const DiskStore *store, Prefix prefix, int count, IdList *states) {
    const CatalogEntry *entries = store->catalog.entries, *end = entries + store->catalog.count;
    Digest digest = first_digest(store, prefix.salt);
    int length = 0;
    while (length + PAGE_TOKENS <= count) {
        digest = digest_of_ids(digest, prefix.ids + length, PAGE_TOKENS, store->config.images);
        EntryName page = name_of_page(digest), state = {""};
        const CatalogEntry *entry =
            bsearch(page.text, entries, end - entries, sizeof *entry, by_name);
        if (!entry)
            break;
        length += PAGE_TOKENS;
        while (++entry < end && memcmp(entry->name.text, page.text, DIGEST_DIGITS) == 0) {
            int tail = name_tokens(entry->name.text);
            if (length + tail > count)
                break;
            if (tail != name_tokens(state.text))
                state = name_of_state(digest, prefix.ids + length, tail, store->config.images);
            if (by_name(state.text, entry) == 0)
                ids_push(states, length + tail);
        }
    }
    return length;
}

int store_match(DiskStore *store, Prefix prefix, int count) {
    AUTO(ids_free) IdList states = {0};
    pthread_mutex_lock(&store->lock);
    int length = follow(store, prefix, count, &states);
    pthread_mutex_unlock(&store->lock);
    return !is_hybrid(store) ? length : states.count ? states.ids[states.count - 1] : 0;
}

/* The entries of a transfer: its whole pages, and then a hybrid's state */

typedef struct {
    DiskStore *store;
    const Transfer *transfer;
    int folder, count;
    Digest *digests; /* of each whole page */
} Chain;

static Chain chain_open(DiskStore *store, const Transfer *transfer) {
    int pages = transfer->length / PAGE_TOKENS;
    REQUIRE(pages > 0);
    Chain chain = {store, transfer, open_or_complain(store), pages + is_hybrid(store),
                   xcalloc(pages, sizeof(Digest))};
    for (int i = 0; i < pages; i++)
        chain.digests[i] =
            digest_of_ids(i ? chain.digests[i - 1] : first_digest(store, transfer->salt),
                          transfer->ids + i * PAGE_TOKENS, PAGE_TOKENS, store->config.images);
    return chain;
}

static void chain_close(Chain *chain) {
    file_close(&chain->folder);
    free(chain->digests);
}

static PoolSpan page_span(const Chain *chain, int index) {
    size_t bytes = chain->store->config.page_bytes;
    return (PoolSpan){POOL_PAGES, chain->transfer->pages[index] * bytes, bytes};
}

static DiskEntry state_at(const Chain *chain, int position) {
    int pages = position / PAGE_TOKENS, tail = position % PAGE_TOKENS;
    size_t bytes = chain->store->config.slot_bytes;
    return (DiskEntry){name_of_state(chain->digests[pages - 1],
                                     chain->transfer->ids + position - tail, tail,
                                     chain->store->config.images),
                       {{POOL_SLOTS, chain->transfer->slot * bytes, bytes},
                        tail ? page_span(chain, pages) : (PoolSpan){0}}};
}

static DiskEntry entry_at(const Chain *chain, int index) {
    if (index == chain->transfer->length / PAGE_TOKENS)
        return state_at(chain, chain->transfer->length);
    return (DiskEntry){name_of_page(chain->digests[index]), {page_span(chain, index)}};
}

/* Saving */

static uint64_t block_bytes(DiskEntry entry) {
    return ROUND_UP(entry_file_bytes(&entry), BLOCK_BYTES);
}

/* Each entry is older than the one before it, and so goes first: a prefix is lost from its end. */
static int64_t stamp_at(const Chain *chain, int index) {
    return chain->store->stamp_base + (int64_t)(chain->transfer->used_ms * 1e6) - index;
}

/* Whether the entry is there, with the right size. Its stamp is then at least that of `index`. */
static bool refresh(const Chain *chain, DiskEntry entry, int index) {
    struct stat status;
    if (!find_file(chain->folder, entry.name.text, &status) ||
        (size_t)status.st_size != entry_file_bytes(&entry))
        return false;
    if (file_time(&status) < stamp_at(chain, index))
        entry_set_stamp(chain->folder, entry.name.text, stamp_at(chain, index));
    return true;
}

void store_lift_rate(DiskStore *store) {
    store->rate_is_lifted = true;
}

/* A prefix may overdraw the allowance, or a long one would never have its turn. */
static bool rate_allows(DiskStore *store) {
    double now = clock_ms(), hourly = (double)store->config.bytes_per_hour;
    store->allowance =
        MIN(hourly, store->allowance + hourly * (now - store->allowance_ms) / MS_PER_HOUR);
    store->allowance_ms = now;
    if (store->allowance > 0 || store->rate_is_lifted)
        return true;
    warn(store, "skipped a prefix, to keep to the bytes that may be written in an hour");
    return false;
}

/* As many as there is room for. Pages alone are of no use to a hybrid. */
static bool write_missing(const Chain *chain, const IdList *missing, const Mover *mover) {
    DiskStore *store = chain->store;
    uint64_t bytes = 0;
    for (size_t i = 0; i < missing->count; i++)
        bytes += block_bytes(entry_at(chain, missing->ids[i]));
    uint64_t room = make_room(store, chain->folder, bytes, stamp_at(chain, chain->count - 1),
                              !is_hybrid(store));
    if (room < bytes && is_hybrid(store))
        return false;
    for (size_t i = 0; i < missing->count; i++) {
        DiskEntry entry = entry_at(chain, missing->ids[i]);
        if (room < block_bytes(entry))
            return false;
        Error error;
        IoOutcome outcome =
            entry_write(chain->folder, &entry, stamp_at(chain, missing->ids[i]), mover, &error);
        if (outcome >= IO_FAILED)
            store_count_failure(store, error.text);
        if (outcome != IO_DONE)
            return false;
        room -= block_bytes(entry);
        store->allowance -= (double)block_bytes(entry);
        store->saved_tokens += name_tokens(entry.name.text);
    }
    return true;
}

/* Whether all of the chain is on the disk after it. */
static bool complete_chain(const Chain *chain, const Mover *mover) {
    AUTO(ids_free) IdList missing = {0};
    for (int i = 0; i < chain->count; i++)
        if (!refresh(chain, entry_at(chain, i), i))
            ids_push(&missing, i);
    if (missing.count == 0 || !rate_allows(chain->store))
        return missing.count == 0;
    bool is_whole = write_missing(chain, &missing, mover);
    update_catalog(chain->store, chain->folder);
    return is_whole;
}

/* A state that is saved less than a page before this one serves in its place. */
static bool keeps_nearby_state(const Chain *chain, int position) {
    int pages = position / PAGE_TOKENS;
    bool keeps = chain->transfer->length - position < PAGE_TOKENS;
    for (int i = 0; keeps && i <= pages; i++)
        keeps = refresh(chain, i < pages ? entry_at(chain, i) : state_at(chain, position), i);
    return keeps;
}

/* A long conversation leaves a state at every pause, which would push the other conversations out.
 * So those between its first, which others share, and its latest become the first to go. */
static void save_locked(const Chain *chain, const Mover *mover) {
    AUTO(ids_free) IdList states = {0};
    follow(chain->store, transfer_prefix(chain->transfer), chain->transfer->length, &states);
    bool is_served = states.count && keeps_nearby_state(chain, states.ids[states.count - 1]);
    if (!is_served && complete_chain(chain, mover))
        for (size_t i = 1; i + RECENT_STATES < states.count; i++)
            entry_set_stamp(chain->folder, state_at(chain, states.ids[i]).name.text, 0);
}

void store_save(DiskStore *store, const Transfer *transfer, const Mover *mover) {
    Chain chain = chain_open(store, transfer);
    if (chain.folder >= 0 && lock_folder(chain.folder))
        save_locked(&chain, mover);
    else if (chain.folder >= 0)
        warn(store, "skipped a prefix, as another server keeps the folder locked");
    chain_close(&chain);
}

/* Restoring */

int store_restore(DiskStore *store, const Transfer *restore, const Mover *mover) {
    Error error;
    Chain chain = chain_open(store, restore);
    int whole = restore->first_page;
    IoOutcome outcome = chain.folder < 0 ? IO_FAILED : IO_DONE;
    while (outcome == IO_DONE && whole < chain.count) {
        DiskEntry entry = entry_at(&chain, whole);
        outcome = entry_read(chain.folder, &entry, mover, &error);
        if (outcome >= IO_FAILED)
            store_count_failure(store, error.text);
        whole += outcome == IO_DONE;
    }
    /* Those after a damaged one were likely written with it, and would each cost a miss in turn. */
    for (int i = whole; outcome == IO_DAMAGED && i < chain.count; i++)
        unlinkat(chain.folder, entry_at(&chain, i).name.text, 0);
    if (outcome >= IO_FAILED)
        update_catalog(store, chain.folder);
    chain_close(&chain);

    int length = outcome == IO_DONE ? restore->length : whole * PAGE_TOKENS;
    if (outcome == IO_STOPPED || (outcome != IO_DONE && is_hybrid(store)))
        return 0;
    store->restored_tokens += length - restore->first_page * PAGE_TOKENS;
    return length;
}
