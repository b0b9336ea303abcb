/* The entries that a folder held at one time, of every model. No I/O. */
#pragma once

#include "base/buffer.h"
#include "keys.h"

typedef struct {
    Key key;
    uint64_t bytes; /* in whole blocks */
    int64_t stamp;  /* its last use, in nanoseconds since 1970 */
} Entry;

/* A zeroed one is empty. */
typedef struct {
    Entry *entries;
    size_t count, capacity;
    uint64_t bytes;
} Catalog;

void catalog_add(Catalog *catalog, const Entry *entry);
void catalog_free(Catalog *catalog);

void catalog_sort_by_key(Catalog *catalog);
void catalog_sort_by_age(Catalog *catalog); /* oldest first */

/* Follows the first `count` ids through a catalog that is sorted by key. Gives the tokens in its
 * unbroken run of pages, and appends the positions of the states that those lead to, ascending. */
int catalog_follow(const Catalog *catalog, Digest identity, Prefix prefix, int count,
                   IdList *states);
