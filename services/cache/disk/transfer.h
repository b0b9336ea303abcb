/* A prefix on its way between the pools and the disk, and the disk as the lease manager sees it. */
#pragma once

#include "backend/batch.h"
#include "base/memory.h"

/* Prefixes have nothing in common unless their salts are equal. */
typedef struct {
    const char *salt;
    const int32_t *ids; /* those of an image are negative: see image/ids.h */
} Prefix;

/* An attention-only model's prefix is whole pages. A hybrid's ends at a snapshot, and has at least
 * one. */
typedef struct {
    bool is_restore;
    char *salt;
    int32_t *ids;
    int length;
    int32_t *pages; /* all that the ids lie in */
    int first_page; /* a restore leaves those before it alone */
    int slot;       /* of the snapshot, or NO_SLOT */
    double used_ms; /* when the prefix that is to be saved was last used */
} Transfer;

static inline int transfer_page_count(const Transfer *transfer) {
    return CEIL_DIV(transfer->length, PAGE_TOKENS);
}

/* Its ids and pages are unwritten. */
static inline Transfer *transfer_new(const char *salt, int length, int slot) {
    Transfer *transfer = xmalloc(sizeof *transfer);
    *transfer = (Transfer){.salt = xstrdup(salt), .length = length, .slot = slot};
    transfer->ids = xmalloc(length * sizeof *transfer->ids);
    transfer->pages = xmalloc(transfer_page_count(transfer) * sizeof *transfer->pages);
    return transfer;
}

static inline void transfer_free(Transfer *transfer) {
    free(transfer->salt);
    free(transfer->ids);
    free(transfer->pages);
    free(transfer);
}

static inline Prefix transfer_prefix(const Transfer *transfer) {
    return (Prefix){transfer->salt, transfer->ids};
}

/* Neither call may wait for I/O. Transfers must be carried out one at a time and in order, since a
 * restore may fill the very pages that an earlier save reads. */
typedef struct {
    /* How many of the first `count` ids could be restored. */
    int (*match)(void *context, Prefix prefix, int count);
    /* Takes the transfer over, and may not call its giver back before it returns. */
    void (*begin)(void *context, Transfer *transfer);
    void *context;
} Disk;
