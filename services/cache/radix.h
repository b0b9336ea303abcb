/* The index of reusable prefixes: a radix tree whose nodes are pages. It holds one reference to
 * each page and snapshot slot in it, so evicting what a lease also holds is safe.
 *
 * Recurrent state can't be cut back. A hybrid model's prefix is therefore reusable only up to a
 * snapshot, and its tree keeps no page that leads to none. */
#pragma once

#include "disk/transfer.h"

/* A block pool: numbered pages or slots, counted by reference. The last one freed is the next one
 * taken, so memory that was never needed is never touched. */

typedef struct {
    int total, free_count;
    int *references;
    int *free_blocks;
    /* Transfers that are reading or writing each. A block may be freed and taken meanwhile, but its
     * new holder may not write to it. */
    int *pins;
} BlockPool;

static inline BlockPool blocks_new(int total) {
    BlockPool pool = {.total = total,
                      .free_count = total,
                      .references = xcalloc(total, sizeof(int)),
                      .free_blocks = xcalloc(total, sizeof(int)),
                      .pins = xcalloc(total, sizeof(int))};
    for (int i = 0; i < total; i++)
        pool.free_blocks[i] = total - 1 - i;
    return pool;
}

static inline void blocks_free(BlockPool *pool) {
    free(pool->references);
    free(pool->free_blocks);
    free(pool->pins);
}

/* With one reference. One must be free. */
static inline int blocks_take(BlockPool *pool) {
    REQUIRE(pool->free_count > 0);
    int block = pool->free_blocks[--pool->free_count];
    pool->references[block] = 1;
    return block;
}

static inline void blocks_hold(BlockPool *pool, int block) {
    REQUIRE(pool->references[block] > 0);
    pool->references[block]++;
}

static inline void blocks_drop(BlockPool *pool, int block) {
    REQUIRE(pool->references[block] > 0);
    if (--pool->references[block] == 0)
        pool->free_blocks[pool->free_count++] = block;
}

/* What the lease manager and its prefix index both draw on. */
typedef struct {
    BlockPool pages, slots;
    Disk disk; /* zeros without one */
    double now_ms;
} Storage;

static inline void storage_pin(Storage *storage, const Transfer *transfer, int change) {
    for (int i = transfer->first_page; i < transfer_page_count(transfer); i++)
        storage->pages.pins[transfer->pages[i]] += change;
    if (transfer->slot != NO_SLOT)
        storage->slots.pins[transfer->slot] += change;
}

static inline void storage_begin_transfer(Storage *storage, Transfer *transfer) {
    storage_pin(storage, transfer, 1);
    storage->disk.begin(storage->disk.context, transfer);
}

/* A prefix is worth a snapshot, or a wait, if that saves this many tokens. */
enum { BRANCH_TOKENS = 64 };

typedef struct Radix Radix;

typedef struct {
    int length;        /* reusable tokens */
    int slot;          /* the snapshot there, or NO_SLOT */
    int shared;        /* tokens in common with some prefix in the tree; at least `length` */
    bool is_next_turn; /* the snapshot is one that a request left for its conversation */
} PrefixMatch;

/* Who is expected to want a snapshot. */
typedef enum {
    FOR_NOBODY,    /* its conversation has moved on */
    FOR_ANYBODY,   /* a place where prompts may part, such as the end of a system message */
    FOR_ECHO,      /* the next turn, if the client sends the reply back unchanged */
    FOR_NEXT_TURN, /* the next turn in any case */
    FOR_SEVERAL,   /* prompts have been seen to part there */
} Purpose;

typedef struct {
    int position, slot;
    Purpose purpose;
    uint64_t maker; /* the request's number from radix_reuse() */
} NewSnapshot;

Radix *radix_new(Storage *storage, bool needs_snapshots);
void radix_free(Radix *radix);

/* The longest reusable prefix of the first `count` ids. `pages` receives those that it lies in. */
PrefixMatch radix_match(const Radix *radix, Prefix prefix, int count, int32_t *pages);

/* Records that a request reuses the first `length` ids, and that its successors are likely
 * to want the snapshots at the `wanted` positions, the last above all. Returns a number for it. */
uint64_t radix_reuse(Radix *radix, Prefix prefix, int length, const int32_t *wanted,
                     int wanted_count);

/* Add a computed prefix: an attention-only model's as it is, a hybrid's by its snapshots. What the
 * tree has already stays. */
void radix_insert(Radix *radix, Prefix prefix, int count, const int32_t *pages);
void radix_insert_snapshot(Radix *radix, Prefix prefix, const int32_t *pages,
                           const NewSnapshot *snapshot);

/* Evicts until that many are free, or nothing that could be freed is left. */
void radix_free_pages(Radix *radix, int count);

/* Whether a slot is free, after an eviction if need be. A snapshot that is needed goes only if the
 * tokens that it is expected to save are fewer than `bid`. */
bool radix_free_slot(Radix *radix, double bid);

/* The tokens that a new snapshot is expected to save, if it lies that far past the one before. */
double radix_bid(Purpose purpose, int tokens);

/* What would be free if all that the tree alone holds were evicted. */
int radix_spare_pages(const Radix *radix);
bool radix_can_spare_pages(const Radix *radix, int count); /* which counts only so far */
int radix_spare_slots(const Radix *radix);

/* With a disk, the tree offers it a prefix once after each use: an attention-only model's whole
 * pages, or a snapshot that a later request is likely to want. A transfer holds no references. What
 * is evicted is offered first. */

/* Offers the most recently used prefix that no lease holds and that was last used by then. */
bool radix_offer_idle(Radix *radix, double used_by_ms);

/* Has everything offered again. */
void radix_forget_offers(Radix *radix);
