/* An entry of the disk cache, which is one file: a whole page, or a state, which is a snapshot with
 * the part of a page between it and the last whole one.
 *
 * A page's name is a digest of the model's identity, the salt and every id and image up to its end,
 * so equal prefixes share their files, and no id is stored. It sorts just before the names of its
 * states.
 *
 * A file is the pools' bytes as they are, and then a checksum of its name and of them. Its
 * modification time is its stamp. Nothing is synced: the checksum finds what a power cut tore. */
#pragma once

#include "image/ids.h"
#include "model/plan.h"

typedef struct {
    uint64_t halves[2];
} Digest;

/* SHA-256, cut short: a client chooses the ids, and must not be able to name another's entry. */
Digest digest_of(Digest parent, const void *data, size_t bytes);

/* Of at most a page of ids. An image's stand for its hash; without images, `images` may be NULL. */
Digest digest_of_ids(Digest parent, const int32_t *ids, int count, ImageIds *images);

enum { DIGEST_DIGITS = 32, ENTRY_PIECE_BYTES = 4 << 20 };

typedef struct {
    char text[80];
} EntryName;

EntryName name_of_page(Digest page);
EntryName name_of_state(Digest page, const int32_t *tail_ids, int tail, ImageIds *images);

/* The tokens that an entry adds to the whole pages before it. -1 for a name that is no entry's. */
int name_tokens(const char *name);

typedef struct {
    PoolIndex pool;
    size_t offset, bytes;
} PoolSpan;

typedef struct {
    EntryName name;
    PoolSpan spans[2]; /* the second may be empty */
} DiskEntry;

size_t entry_file_bytes(const DiskEntry *entry);

/* IO_STOPPED is for no fault. The two after it fill the Error. */
typedef enum { IO_DONE, IO_STOPPED, IO_FAILED, IO_DAMAGED } IoOutcome;

/* Copies between a span of at most ENTRY_PIECE_BYTES and `piece`, which is that large: to the pool
 * in a restore, and from it in a save. */
typedef struct {
    IoOutcome (*move)(void *context, PoolSpan span, void *piece, Error *error);
    void *context;
    void *piece;
} Mover;

IoOutcome entry_read(int folder, const DiskEntry *entry, const Mover *mover, Error *error);

/* For the holder of the folder's lock. The entry appears whole or not at all. */
IoOutcome entry_write(int folder, const DiskEntry *entry, int64_t stamp, const Mover *mover,
                      Error *error);

/* Only the lock's holder writes, so one name is enough, and one left over is a dead process's. */
#define PARTIAL_NAME "entry.partial"

/* A stamp is the last use, in nanoseconds since 1970. */
void entry_set_stamp(int folder, const char *name, int64_t stamp);
