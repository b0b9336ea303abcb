/* The store on real files, with pools whose bytes follow from the ids. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/batch.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"
#include "file_system.h"
#include "services/cache/disk/store.h"
#include "tests/unit/scratch.h"
#include "tests/unit/unit.h"

enum {
    PAGE_BYTES = 4000,
    PAGE_ENTRY = 4096,
    SLOT_BYTES = 12000,
    STATE_ENTRY = 16384, /* with a part of a page */
    MOST_PAGES = 32,
    PLENTY = 1 << 30,
};

static char pools[POOL_COUNT][MOST_PAGES * PAGE_BYTES];
static char piece[ENTRY_PIECE_BYTES];
static bool hybrid;
static int moves_left = -1; /* before the mover stops */
static const char *salt = "";

static IoOutcome move(void *context, PoolSpan span, void *host, Error *error) {
    (void)error;
    if (moves_left == 0)
        return IO_STOPPED;
    moves_left--;
    char *pool = pools[span.pool] + span.offset;
    bool is_restore = ((const Transfer *)context)->is_restore;
    memcpy(is_restore ? pool : host, is_restore ? host : pool, span.bytes);
    return IO_DONE;
}

static DiskStore *open_with(uint64_t most_bytes, uint64_t bytes_per_hour, uint8_t model) {
    log_configure("test", LOG_ERROR);
    return store_open(&(StoreConfig){scratch_folder(),
                                     most_bytes,
                                     bytes_per_hour,
                                     {{model}},
                                     PAGE_BYTES,
                                     hybrid ? SLOT_BYTES : 0,
                                     NULL});
}

static DiskStore *open_store(uint64_t most_bytes) {
    return open_with(most_bytes, PLENTY, 0);
}

/* Conversations have nothing in common. */
static Transfer *transfer_of(int conversation, int length) {
    Transfer *transfer = transfer_new(salt, length, hybrid ? 1 : NO_SLOT);
    for (int i = 0; i < length; i++)
        transfer->ids[i] = 10000 * conversation + i;
    for (int i = 0; i < transfer_page_count(transfer); i++)
        transfer->pages[i] = MOST_PAGES - 1 - i;
    return transfer;
}

static void fill(char *bytes, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++)
        bytes[i] = (char)random_at(seed, i);
}

static void compute(const Transfer *transfer, char into[POOL_COUNT][sizeof pools[0]]) {
    memset(into, 0, sizeof pools);
    for (int i = 0; i < transfer_page_count(transfer); i++)
        fill(into[POOL_PAGES] + transfer->pages[i] * PAGE_BYTES, PAGE_BYTES,
             transfer->ids[i * PAGE_TOKENS]);
    if (hybrid)
        fill(into[POOL_SLOTS] + SLOT_BYTES, SLOT_BYTES, transfer->ids[transfer->length - 1]);
}

static void save_used(DiskStore *store, int conversation, int length, double used_ms) {
    Transfer *transfer = transfer_of(conversation, length);
    transfer->used_ms = used_ms;
    compute(transfer, pools);
    store_save(store, transfer, &(Mover){move, transfer, piece});
    transfer_free(transfer);
}

static void save(DiskStore *store, int conversation, int length) {
    save_used(store, conversation, length, clock_ms());
}

static int match(DiskStore *store, int conversation, int count) {
    Transfer *transfer = transfer_of(conversation, count);
    int length = store_match(store, transfer_prefix(transfer), count);
    transfer_free(transfer);
    return length;
}

/* Checks every byte of a whole restore, and that it has written no others. */
static int restore(DiskStore *store, int conversation, int length) {
    static char expected[POOL_COUNT][sizeof pools[0]];
    Transfer *transfer = transfer_of(conversation, length);
    transfer->is_restore = true;
    memset(pools, 0, sizeof pools);
    int restored = store_restore(store, transfer, &(Mover){move, transfer, piece});
    compute(transfer, expected);
    ck_assert(restored < length || memcmp(pools, expected, sizeof pools) == 0);
    transfer_free(transfer);
    return restored;
}

static CacheVitals vitals_of(DiskStore *store) {
    CacheVitals vitals = {0};
    store_report(store, &vitals);
    return vitals;
}

static const char *path_of(const char *name) {
    static char path[256];
    snprintf(path, sizeof path, "%s/" ENTRIES_FOLDER "/%s", scratch_folder(), name);
    return path;
}

static const char *page_path(int conversation, int page) {
    Transfer *transfer = transfer_of(conversation, (page + 1) * PAGE_TOKENS);
    Digest digest = digest_of((Digest){0}, salt, strlen(salt));
    for (int i = 0; i <= page; i++)
        digest = digest_of(digest, transfer->ids + i * PAGE_TOKENS, PAGE_TOKENS * sizeof(int32_t));
    transfer_free(transfer);
    return path_of(name_of_page(digest).text);
}

static int count_files(const char *pattern) {
    glob_t found = {0};
    glob(path_of(pattern), 0, NULL, &found);
    int count = (int)found.gl_pathc;
    globfree(&found);
    return count;
}

TEST_EACH(a_prefix_comes_back_only_for_its_model_salt_and_ids, 3) {
    hybrid = _i > 0;
    int length = _i == 2 ? 200 : 192;
    DiskStore *store = open_store(PLENTY), *other = open_with(PLENTY, PLENTY, 1);
    save(store, 0, length);
    store_close(store);
    store = open_store(PLENTY);
    ck_assert_int_eq(match(store, 0, 500), length);
    ck_assert_int_eq(restore(store, 0, length), length);
    ck_assert_int_eq(vitals_of(store).disk_restored_tokens, length);
    ck_assert_int_eq(match(store, 0, length - 1), hybrid ? 0 : 128);

    Transfer *parted = transfer_of(0, 500);
    parted->ids[length - 1] = 7;
    ck_assert_int_eq(store_match(store, transfer_prefix(parted), 500), hybrid ? 0 : 128);
    transfer_free(parted);
    store_poll(other);
    ck_assert_int_eq(match(other, 0, 500), 0);
    salt = "tenant";
    ck_assert_int_eq(match(store, 0, 500), 0);
    store_close(store);
    store_close(other);
}

TEST(a_longer_prefix_writes_only_what_is_new) {
    hybrid = true;
    DiskStore *store = open_store(PLENTY);
    save(store, 0, 200);
    moves_left = 100;
    save(store, 0, 200);
    save(store, 0, 263); /* too near the last to be worth a state */
    ck_assert_int_eq(moves_left, 100);
    save(store, 0, 330);
    ck_assert_int_eq(moves_left, 100 - 4); /* two pages, the slot and a part of a page */
    ck_assert_int_eq(vitals_of(store).disk_bytes, 5 * PAGE_ENTRY + 2 * STATE_ENTRY);
    ck_assert(match(store, 0, 329) == 200 && restore(store, 0, 330) == 330);
    store_close(store);
}

static IoOutcome move_large(void *context, PoolSpan span, void *host, Error *error) {
    (void)error;
    char **sides = context; /* the pool to write or NULL, and the one to read */
    REQUIRE(span.bytes <= ENTRY_PIECE_BYTES);
    memcpy(sides[0] ? sides[0] + span.offset : host, sides[0] ? host : sides[1] + span.offset,
           span.bytes);
    return IO_DONE;
}

TEST(an_entry_may_be_larger_than_a_piece) {
    enum { FIRST = ENTRY_PIECE_BYTES + 1000, BYTES = FIRST + 77 };
    char *from = xmalloc(BYTES), *to = xcalloc(1, BYTES);
    fill(from, BYTES, 1);
    DiskEntry content = {{"large"}, {{POOL_SLOTS, 77, FIRST}, {POOL_PAGES, 0, 77}}};
    Error error;
    int folder = open(scratch_folder(), O_RDONLY | O_CLOEXEC);
    Mover out = {move_large, (char *[]){NULL, from}, piece};
    Mover in = {move_large, (char *[]){to, NULL}, piece};
    ck_assert(entry_write(folder, &content, 0, &out, &error) == IO_DONE);
    ck_assert(entry_read(folder, &content, &in, &error) == IO_DONE);
    ck_assert(memcmp(from, to, BYTES) == 0);
    close(folder);
    free(from);
    free(to);
}

enum { FLIPPED, TORN, EMPTIED, DELETED, MISNAMED, DAMAGES };

static void damage(int how) {
    char *path = xstrdup(page_path(0, 2));
    int fd = open(path, O_RDWR | O_CLOEXEC);
    char byte;
    ck_assert_int_eq(pread(fd, &byte, 1, 1234), 1);
    byte ^= 16;
    ck_assert(how == FLIPPED    ? pwrite(fd, &byte, 1, 1234) == 1
              : how == DELETED  ? unlink(path) == 0
              : how == MISNAMED ? rename(page_path(0, 3), path) == 0
                                : ftruncate(fd, how == TORN ? PAGE_BYTES : 0) == 0);
    close(fd);
    free(path);
}

TEST_EACH(damage_costs_a_miss_and_the_next_save_mends_it, 2 * DAMAGES) {
    hybrid = _i % 2;
    DiskStore *store = open_store(PLENTY);
    save(store, 0, 256);
    damage(_i / 2);
    ck_assert_int_eq(restore(store, 0, 256), hybrid ? 0 : 128);
    ck_assert_int_eq(match(store, 0, 256), hybrid ? 0 : 128);
    ck_assert_int_eq(vitals_of(store).disk_errors, 1);
    save(store, 0, 256);
    ck_assert_int_eq(restore(store, 0, 256), 256);
    store_close(store);
}

TEST(the_least_recently_used_prefix_is_lost_from_its_end) {
    DiskStore *store = open_store(10 * PAGE_ENTRY);
    save(store, 0, 256);
    save(store, 1, 256);
    save(store, 0, 256);
    save(store, 2, 256);
    ck_assert(match(store, 0, 999) == 256 && match(store, 1, 999) == 128);
    ck_assert_int_eq(match(store, 2, 999), 256);
    save_used(store, 3, 256, clock_ms() - 1e6); /* older than all */
    ck_assert_int_eq(match(store, 3, 999), 0);
    save(store, 4, 1280);
    ck_assert(match(store, 4, 1280) == 640 && count_files("*") == 10);
    store_close(store);
    store = open_store(3 * PAGE_ENTRY);
    ck_assert(match(store, 4, 1280) == 192 && count_files("*") == 3);
    store_close(store);
}

TEST(a_hybrid_prefix_that_cannot_fit_evicts_nothing) {
    hybrid = true;
    DiskStore *store = open_store(4 * PAGE_ENTRY + STATE_ENTRY);
    save(store, 0, 200);
    save(store, 1, 330);
    ck_assert(match(store, 0, 999) == 200 && count_files("*") == 4);
    store_close(store);
}

TEST(a_long_conversation_makes_room_from_its_own_past) {
    hybrid = true;
    DiskStore *store = open_store(24 * PAGE_ENTRY + 6 * STATE_ENTRY);
    save(store, 0, 200);
    for (int turn = 1; turn <= 14; turn++)
        save(store, 1, 100 * turn);
    ck_assert(match(store, 0, 999) == 200 && match(store, 1, 1500) == 1400);
    ck_assert(match(store, 1, 1399) == 1300 && match(store, 1, 199) == 100);
    store_close(store);
}

TEST(a_clock_that_is_set_back_keeps_the_order) {
    DiskStore *store = open_store(PAGE_ENTRY);
    save(store, 0, 64);
    store_close(store);
    struct timespec future = {.tv_sec = time(NULL) + 1000000};
    ck_assert(utimensat(AT_FDCWD, page_path(0, 0), (struct timespec[]){future, future}, 0) == 0);
    store = open_store(PAGE_ENTRY);
    save(store, 1, 64);
    ck_assert_int_eq(match(store, 1, 64), 64);
    store_close(store);
}

TEST(files_are_private_and_foreign_ones_stay) {
    Error error;
    ck_assert(store_prepare(scratch_folder(), &error) && chmod(path_of(""), 0755) == 0);
    const char *names[] = {"notes.txt", "00.page", "0123456789abcdef0123456789abcdef.page.old",
                           "0123456789abcdef0123456789abcdef.state", "entry.partial"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        ck_assert(file_write_in(path_of(""), names[i], "text", 4, &error));
    umask(0);
    DiskStore *store = open_store(PAGE_ENTRY);
    for (int conversation = 0; conversation < 3; conversation++)
        save(store, conversation, 64);
    for (size_t i = 0; i < COUNT_OF(names); i++) /* the last is a dead writer's */
        ck_assert(file_exists(path_of(names[i])) == (i + 1 < COUNT_OF(names)));
    struct stat folder, file;
    ck_assert(stat(path_of(""), &folder) == 0 && stat(page_path(2, 0), &file) == 0);
    ck_assert((folder.st_mode & 0777) == 0700 && (file.st_mode & 0777) == 0600);
    store_close(store);
    ck_assert(!store_prepare(path_of(names[0]), &error));
    assert_contains(error.text, "Not a directory");
}

TEST(two_stores_share_a_folder_and_its_bound) {
    DiskStore *stores[] = {open_store(6 * PAGE_ENTRY), open_store(6 * PAGE_ENTRY)};
    for (int conversation = 0; conversation < 6; conversation++) {
        save(stores[conversation % 2], conversation, 192);
        ck_assert_int_le(count_files("*"), 6);
    }
    ck_assert(match(stores[1], 4, 999) == 192 && restore(stores[1], 4, 192) == 192);
    ck_assert_int_eq(restore(stores[0], 2, 192), 0); /* which it has not yet seen go */
    store_close(stores[0]);
    store_close(stores[1]);
}

TEST(a_write_that_fails_or_is_stopped_leaves_only_whole_entries) {
    hybrid = true;
    DiskStore *store = open_store(PLENTY);
    moves_left = 4;
    save(store, 0, 200);
    ck_assert(count_files("*") == 3 && vitals_of(store).disk_errors == 0);
    moves_left = -1;

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){2 * PAGE_BYTES, before.rlim_max});
    save(store, 0, 200);
    setrlimit(RLIMIT_FSIZE, &before);
    ck_assert(count_files("*") == 3 && vitals_of(store).disk_errors == 1);
    ck_assert_int_eq(match(store, 0, 999), 0);
    save(store, 0, 200);
    ck_assert_int_eq(restore(store, 0, 200), 200);
    store_close(store);
}

TEST(on_a_full_disk_new_entries_only_replace_old_ones) {
    DiskStore *store = open_store(PLENTY);
    save(store, 0, 256);
    file_system_free_bytes = 1 << 20;
    save(store, 1, 192);
    ck_assert(match(store, 0, 999) == 64 && match(store, 1, 999) == 192);
    ck_assert_int_eq(vitals_of(store).disk_errors, 0);
    save(store, 2, 640);
    ck_assert(match(store, 2, 999) == 256 && vitals_of(store).disk_errors == 1);
    store_close(store);
}

TEST(writing_pauses_when_the_hours_bytes_are_spent_but_for_a_stop) {
    DiskStore *store = open_with(PLENTY, 6 * PAGE_ENTRY, 0);
    for (int conversation = 0; conversation < 3; conversation++)
        save(store, conversation, 256);
    ck_assert(match(store, 1, 999) == 256 && match(store, 2, 999) == 0);
    store_lift_rate(store);
    save(store, 2, 256);
    ck_assert_int_eq(match(store, 2, 999), 256);
    store_close(store);
}
