/* The index of reusable prefixes: a radix tree whose nodes are pages. It holds one reference to
 * each page and snapshot slot in it, so evicting what a lease also holds is safe.
 *
 * Recurrent state can't be cut back. A hybrid model's prefix is therefore reusable only up to a
 * snapshot, and its tree keeps no page that leads to none. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cache.pb.h"
#include "stock.h"

typedef struct Radix Radix;

typedef struct {
    int length; /* reusable tokens */
    int slot;   /* the snapshot there, or NO_SLOT */
    int shared; /* tokens in common with some prefix in the tree; at least `length` */
} Match;

Radix *radix_new(Stock *pages, Stock *slots, bool needs_snapshots);
void radix_free(Radix *radix);

/* The longest reusable prefix of `ids`. `pages` receives the pages that it lies in. */
Match radix_match(const Radix *radix, const int32_t *ids, int count, int32_t *pages);

/* Records that a request reuses the first `length` of `ids`, and that its successors are likely
 * to want the snapshots at the `wanted` positions. */
void radix_reuse(Radix *radix, const int32_t *ids, int length, const int32_t *wanted,
                 int wanted_count);

/* Adds a computed prefix, with its snapshots in ascending order. What the tree has already stays.
 */
void radix_insert(Radix *radix, const int32_t *ids, int count, const int32_t *pages,
                  const PlannedSnapshot *snapshots, int snapshot_count);

/* Evict until that many are free, or nothing that could be freed is left. */
void radix_free_pages(Radix *radix, int count);
void radix_free_slots(Radix *radix, int count);

/* What would be free if all that the tree alone holds were evicted. */
int radix_spare_pages(const Radix *radix);
int radix_spare_slots(const Radix *radix);
