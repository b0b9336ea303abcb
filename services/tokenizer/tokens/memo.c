/* Two generations. Entries go into the young one, and are copied there when found in the old one.
 * When the young one is full, the old one is dropped whole and they change places. */
#include "memo.h"

#include <xxhash.h>

#include "base/random.h"

enum { BUCKETS = 1 << 14 };

typedef struct MemoEntry {
    struct MemoEntry *next;
    uint64_t hash;
    uint32_t length, count;
    int32_t ids[]; /* then the segment's bytes */
} MemoEntry;

typedef struct {
    Arena arena;
    MemoEntry *buckets[BUCKETS];
} Generation;

struct Memo {
    Generation generations[2];
    int young;
    size_t generation_bytes;
    uint64_t seed; /* unknown to clients, who so can't aim at one bucket */
};

Memo *memo_new(size_t bytes) {
    Memo *memo = xcalloc(1, sizeof *memo);
    memo->generation_bytes = bytes / 2;
    memo->seed = random_entropy();
    return memo;
}

void memo_free(Memo *memo) {
    for (int i = 0; memo && i < 2; i++)
        arena_free(&memo->generations[i].arena);
    free(memo);
}

static uint64_t hash_of(const Memo *memo, Text segment) {
    return XXH3_64bits_withSeed(segment.bytes, segment.length, memo->seed);
}

static const MemoEntry *find(const Generation *generation, Text segment, uint64_t hash) {
    const MemoEntry *entry = generation->buckets[hash % BUCKETS];
    while (entry && (entry->hash != hash || entry->length != segment.length ||
                     memcmp(entry->ids + entry->count, segment.bytes, segment.length) != 0))
        entry = entry->next;
    return entry;
}

void memo_store(Memo *memo, Text segment, const int32_t *ids, size_t count) {
    size_t bytes = sizeof(MemoEntry) + count * sizeof *ids + segment.length;
    if (!count || bytes > memo->generation_bytes)
        return;
    Generation *young = &memo->generations[memo->young];
    if (young->arena.used + bytes > memo->generation_bytes) {
        memo->young = !memo->young;
        young = &memo->generations[memo->young];
        arena_reset(&young->arena);
        memset(young->buckets, 0, sizeof young->buckets);
    }
    uint64_t hash = hash_of(memo, segment);
    MemoEntry *entry = arena_take(&young->arena, bytes), **bucket = &young->buckets[hash % BUCKETS];
    *entry = (MemoEntry){*bucket, hash, segment.length, (uint32_t)count};
    memcpy(mempcpy(entry->ids, ids, count * sizeof *ids), segment.bytes, segment.length);
    *bucket = entry;
}

bool memo_recall(Memo *memo, Text segment, IdList *out) {
    uint64_t hash = hash_of(memo, segment);
    const MemoEntry *young = find(&memo->generations[memo->young], segment, hash);
    const MemoEntry *entry = young ? young : find(&memo->generations[!memo->young], segment, hash);
    if (!entry)
        return false;
    size_t count = entry->count;
    ids_add(out, entry->ids, count);
    if (!young) /* from the copy, since storing may drop the entry */
        memo_store(memo, segment, out->ids + out->count - count, count);
    return true;
}
