/* The names of entries. A page's is a digest of the model's identity, the salt and every id up to
 * its end, so equal prefixes share their files, and no id is stored. */
#pragma once

#include <stddef.h>

#include "../transfer.h"

typedef struct {
    uint8_t bytes[16];
} Digest;

/* SHA-256, cut short: a client chooses the ids, and must not be able to name another's entry. */
Digest digest_of(Digest parent, const void *data, size_t bytes);

/* A page entry is one whole page. A state entry is a snapshot, with the part of a page between it
 * and the last whole one. As bytes, a page's key sorts just before those of its states. */
typedef struct {
    Digest page;
    uint8_t is_state;
    uint8_t tail; /* the state's tokens after the page */
    Digest state;
} Key;

int key_compare(const Key *a, const Key *b);

/* What precedes the first page of every prefix with that salt. */
Key key_of_start(Digest identity, const char *salt);
Key key_of_page(const Key *previous, const int32_t *ids);
Key key_of_state(const Key *page, const int32_t *tail_ids, int tail);

typedef struct {
    char text[80];
} FileName;

FileName key_file_name(const Key *key);

/* False for any name that key_file_name() doesn't give. */
bool key_parse(const char *name, Key *key);
