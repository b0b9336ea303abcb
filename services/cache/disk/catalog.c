#include "catalog.h"

#include <string.h>

#include "backend/batch.h"
#include "base/memory.h"

void catalog_add(Catalog *catalog, const Entry *entry) {
    if (catalog->count == catalog->capacity) {
        catalog->capacity = MAX(64, 2 * catalog->capacity);
        catalog->entries = xrealloc(catalog->entries, catalog->capacity * sizeof *entry);
    }
    catalog->entries[catalog->count++] = *entry;
    catalog->bytes += entry->bytes;
}

void catalog_free(Catalog *catalog) {
    free(catalog->entries);
    *catalog = (Catalog){0};
}

static int compare_keys(const void *a, const void *b) {
    return key_compare(&((const Entry *)a)->key, &((const Entry *)b)->key);
}

static int compare_stamps(const void *a, const void *b) {
    int64_t first = ((const Entry *)a)->stamp, second = ((const Entry *)b)->stamp;
    return (first > second) - (first < second);
}

void catalog_sort_by_key(Catalog *catalog) {
    if (catalog->count)
        qsort(catalog->entries, catalog->count, sizeof(Entry), compare_keys);
}

void catalog_sort_by_age(Catalog *catalog) {
    if (catalog->count)
        qsort(catalog->entries, catalog->count, sizeof(Entry), compare_stamps);
}

static const Entry *find(const Catalog *catalog, const Key *key) {
    return catalog->count ? bsearch(&(Entry){.key = *key}, catalog->entries, catalog->count,
                                    sizeof(Entry), compare_keys)
                          : NULL;
}

/* Of the states after a page that ends at `end`, those whose ids are the prefix's. */
static void add_states(const Catalog *catalog, const Entry *page, const int32_t *ids, int end,
                       int count, IdList *states) {
    Key wanted = page->key;
    for (const Entry *entry = page + 1; entry < catalog->entries + catalog->count; entry++) {
        const Key *key = &entry->key;
        if (memcmp(&key->page, &wanted.page, sizeof key->page) != 0 || end + key->tail > count)
            return;
        if (!wanted.is_state || wanted.tail != key->tail)
            wanted = key_of_state(&page->key, ids + end, key->tail);
        if (key_compare(key, &wanted) == 0)
            ids_push(states, end + key->tail);
    }
}

int catalog_follow(const Catalog *catalog, Digest identity, Prefix prefix, int count,
                   IdList *states) {
    Key key = key_of_start(identity, prefix.salt);
    int length = 0;
    while (length + PAGE_TOKENS <= count) {
        key = key_of_page(&key, prefix.ids + length);
        const Entry *page = find(catalog, &key);
        if (!page)
            break;
        length += PAGE_TOKENS;
        add_states(catalog, page, prefix.ids, length, count, states);
    }
    return length;
}
