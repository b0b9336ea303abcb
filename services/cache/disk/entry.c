#include "entry.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/random.h"

/* Names */

#define DIGEST_FORMAT "%016" PRIx64 "%016" PRIx64

Digest digest_of(Digest parent, const void *data, size_t bytes) {
    uint64_t sum[EVP_MAX_MD_SIZE / sizeof(uint64_t)];
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    REQUIRE(context && EVP_DigestInit_ex(context, EVP_sha256(), NULL) &&
            EVP_DigestUpdate(context, &parent, sizeof parent) &&
            EVP_DigestUpdate(context, data, bytes) &&
            EVP_DigestFinal_ex(context, (uint8_t *)sum, NULL));
    EVP_MD_CTX_free(context);
    return (Digest){{sum[0], sum[1]}};
}

Digest digest_of_ids(Digest parent, const int32_t *ids, int count, ImageIds *images) {
    /* The ids, with -1 where an image begins and -2 where it goes on, and then the hashes. */
    uint8_t key[PAGE_TOKENS * (sizeof *ids + sizeof(ImageHash))], *end = key + count * sizeof *ids;
    for (int i = 0; i < count; i++) {
        bool begins = ids[i] < 0 && (!i || ids[i] != ids[i - 1]);
        memcpy(key + i * sizeof *ids,
               &(int32_t){ids[i] >= 0 ? ids[i]
                          : begins    ? -1
                                      : -2},
               sizeof *ids);
        ImageHash hash;
        if (begins && !image_ids_find(images, ids[i], &hash))
            return (Digest){{random_entropy(), random_entropy()}}; /* no prompt will find it */
        if (begins)
            end = mempcpy(end, &hash, sizeof hash);
    }
    return digest_of(parent, key, (size_t)(end - key));
}

EntryName name_of_page(Digest page) {
    EntryName name;
    snprintf(name.text, sizeof name.text, DIGEST_FORMAT ".page", page.halves[0], page.halves[1]);
    return name;
}

EntryName name_of_state(Digest page, const int32_t *tail_ids, int tail, ImageIds *images) {
    EntryName name;
    Digest state = digest_of_ids(page, tail_ids, tail, images);
    snprintf(name.text, sizeof name.text, DIGEST_FORMAT "01%02x" DIGEST_FORMAT ".state",
             page.halves[0], page.halves[1], (uint8_t)tail, state.halves[0], state.halves[1]);
    return name;
}

int name_tokens(const char *name) {
    size_t digits = strspn(name, "0123456789abcdef");
    if (digits == DIGEST_DIGITS && strcmp(name + digits, ".page") == 0)
        return PAGE_TOKENS;
    if (digits != 2 * DIGEST_DIGITS + 4 || strcmp(name + digits, ".state") != 0)
        return -1;
    long tail = strtol((char[]){name[DIGEST_DIGITS + 2], name[DIGEST_DIGITS + 3], 0}, NULL, 16);
    return tail < PAGE_TOKENS ? (int)tail : -1;
}

/* Files */

typedef XXH128_canonical_t Checksum;

size_t entry_file_bytes(const DiskEntry *entry) {
    return entry->spans[0].bytes + entry->spans[1].bytes + sizeof(Checksum);
}

void entry_set_stamp(int folder, const char *name, int64_t stamp) {
    struct timespec time = {stamp / 1000000000, stamp % 1000000000};
    utimensat(folder, name, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW);
}

/* After the first step that fails, the others do nothing. */
typedef struct {
    const DiskEntry *entry;
    const Mover *mover;
    Error *error;
    int fd;
    bool is_writing;
    IoOutcome outcome;
} EntryStream;

/* Of a system call. */
static void check(EntryStream *stream, bool ok) {
    if (ok || stream->outcome != IO_DONE)
        return;
    bool is_at_fault = !stream->is_writing && (errno == EIO || errno == EACCES);
    stream->outcome = is_at_fault ? IO_DAMAGED : IO_FAILED;
    error_format(stream->error, "can't %s %s: %s", stream->is_writing ? "write" : "read",
                 stream->entry->name.text, strerror(errno));
}

static void report_damage(EntryStream *stream, const char *how) {
    stream->outcome = IO_DAMAGED;
    error_format(stream->error, "%s is damaged: %s", stream->entry->name.text, how);
}

static void pass_bytes(EntryStream *stream, void *data, size_t bytes) {
    for (size_t done = 0; done < bytes && stream->outcome == IO_DONE;) {
        ssize_t count = stream->is_writing ? write(stream->fd, (char *)data + done, bytes - done)
                                           : read(stream->fd, (char *)data + done, bytes - done);
        check(stream, count >= 0 || errno == EINTR);
        if (count == 0)
            report_damage(stream, "it ends early");
        done += MAX(count, 0);
    }
}

/* The checksum is of the copies, as a worker may be writing past the end of the prefix. */
static void pass_span(EntryStream *stream, PoolSpan span, XXH3_state_t *hash) {
    const Mover *mover = stream->mover;
    for (size_t done = 0; done < span.bytes && stream->outcome == IO_DONE;
         done += ENTRY_PIECE_BYTES) {
        PoolSpan piece = {span.pool, span.offset + done, MIN(span.bytes - done, ENTRY_PIECE_BYTES)};
        if (!stream->is_writing)
            pass_bytes(stream, mover->piece, piece.bytes);
        if (stream->outcome == IO_DONE)
            stream->outcome = mover->move(mover->context, piece, mover->piece, stream->error);
        if (stream->is_writing)
            pass_bytes(stream, mover->piece, piece.bytes);
        if (stream->outcome == IO_DONE)
            XXH3_128bits_update(hash, mover->piece, piece.bytes);
    }
}

static void pass_file(EntryStream *stream, int folder, const char *name, int flags) {
    const DiskEntry *entry = stream->entry;
    stream->fd = openat(folder, name, flags | O_CLOEXEC, 0600);
    check(stream, stream->fd >= 0);
    if (stream->fd < 0)
        return;
    XXH3_state_t *hash = XXH3_createState();
    REQUIRE(hash);
    XXH3_128bits_reset(hash);
    XXH3_128bits_update(hash, entry->name.text, strlen(entry->name.text));
    for (size_t i = 0; i < COUNT_OF(entry->spans); i++)
        pass_span(stream, entry->spans[i], hash);
    Checksum computed;
    XXH128_canonicalFromHash(&computed, XXH3_128bits_digest(hash));
    XXH3_freeState(hash);
    Checksum stored = computed;
    pass_bytes(stream, &stored, sizeof stored);
    if (stream->outcome == IO_DONE && memcmp(&stored, &computed, sizeof stored) != 0)
        report_damage(stream, "its checksum is wrong");
    /* Starts the write-back, and spares the page cache, which a Jetson's GPU competes with. */
    posix_fadvise(stream->fd, 0, 0, POSIX_FADV_DONTNEED);
    check(stream, close(stream->fd) == 0 || !stream->is_writing);
}

IoOutcome entry_read(int folder, const DiskEntry *entry, const Mover *mover, Error *error) {
    EntryStream stream = {entry, mover, error, .is_writing = false};
    pass_file(&stream, folder, entry->name.text, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    return stream.outcome;
}

IoOutcome entry_write(int folder, const DiskEntry *entry, int64_t stamp, const Mover *mover,
                      Error *error) {
    EntryStream stream = {entry, mover, error, .is_writing = true};
    pass_file(&stream, folder, PARTIAL_NAME, O_WRONLY | O_CREAT | O_EXCL);
    entry_set_stamp(folder, PARTIAL_NAME, stamp);
    if (stream.outcome == IO_DONE)
        check(&stream, renameat(folder, PARTIAL_NAME, folder, entry->name.text) == 0);
    if (stream.outcome != IO_DONE)
        unlinkat(folder, PARTIAL_NAME, 0);
    return stream.outcome;
}
