/* Prefixes in a folder of bounded size: what is written, and what makes room for it. The folder
 * itself is the only record, so other servers and users may change it at any time. */
#pragma once

#include "cache.pb.h"
#include "entry.h"
#include "transfer.h"

/* Within --disk-cache, so that it can be private whatever that is. */
#define ENTRIES_FOLDER "coppice-prefixes"

typedef struct {
    const char *path; /* --disk-cache */
    uint64_t most_bytes;
    uint64_t bytes_per_hour; /* that may be written, on average and at once */
    Digest identity;
    size_t page_bytes, slot_bytes; /* an attention-only model's slots aren't saved: 0 */
    ImageIds *images;
} StoreConfig;

typedef struct DiskStore DiskStore;

/* Makes the folder. Fails for one that can't be used, but not for a full disk. */
bool store_prepare(const char *path, Error *error);

DiskStore *store_open(const StoreConfig *config);
void store_close(DiskStore *store);

/* These are for any thread, and never wait for I/O. */

int store_match(DiskStore *store, Prefix prefix, int count); /* as Disk.match */
void store_report(DiskStore *store, CacheVitals *vitals);
void store_count_failure(DiskStore *store, const char *text);
void store_lift_rate(DiskStore *store); /* for the last saves: `bytes_per_hour` holds no more */

/* The rest are for one thread at a time. They log and count their failures. */

/* Writes what the folder lacks of the prefix, or nothing if it can't be of use. */
void store_save(DiskStore *store, const Transfer *transfer, const Mover *mover);

/* The length of the prefix that is then whole in the pools, or 0. Damaged entries are removed. */
int store_restore(DiskStore *store, const Transfer *restore, const Mover *mover);

/* Catches up with what others have done to the folder. */
void store_poll(DiskStore *store);
