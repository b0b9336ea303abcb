/* The lease manager: who holds which pages and slots, and who waits for some. It owns the prefix
 * index, deals in numbers only, and does no I/O but a debug log. */
#pragma once

#include "cache.pb.h"
#include "disk/transfer.h"
#include "engine/sizes.h"

typedef struct {
    int pages, slots;
    bool hybrid; /* prefixes are reusable only at snapshots */
    bool reuse;  /* --prefix-cache */
} LeaseConfig;

typedef struct LeaseManager LeaseManager;

/* With NULL, it asks for a lease back, as a more urgent request needs its room. That is asked of
 * one lease at a time, from the last in rank. */
typedef void LeaseGranted(void *context, uint64_t request, const Lease *lease);

LeaseManager *leases_new(const LeaseConfig *config, LeaseGranted *granted, void *context);
void leases_free(LeaseManager *manager);

/* Leases are granted by rank, from inside these calls, as room allows. A request
 * whose prefix another is computing waits for that, and lets others pass. The other's
 * lease may then be granted again, with one more snapshot. As that may come too late, it counts
 * only when exactly its ids are published with `slot_is_current` and without `release`. */
void leases_acquire(LeaseManager *manager, uint64_t request, const Acquire *acquire,
                    const int32_t *ids, int count);
void leases_publish(LeaseManager *manager, uint64_t request, const Publish *publish,
                    const int32_t *ids, int count);

/* Grants a lease again with more pages, as soon as there is room, and ahead of any new lease
 * that is not more urgent. */
void leases_extend(LeaseManager *manager, uint64_t request, int capacity);

/* Of a lease, or of a request that waits for one. */
void leases_rerank(LeaseManager *manager, uint64_t request, uint64_t rank);

/* Ends every lease and wait but those whose request number has `keep` as its high half. What they
 * have published stays. */
void leases_abandon(LeaseManager *manager, uint32_t keep);

/* With a disk, evicted prefixes are saved, and a request first has its prefix restored. No lease is
 * sent while a transfer uses a page or a slot that its worker could write. */
void leases_use_disk(LeaseManager *manager, const Disk *disk);

/* For the calls that follow. */
void leases_set_time(LeaseManager *manager, double now_ms);

/* Begins to save one prefix that was last used by then. False if none is left. */
bool leases_save_idle(LeaseManager *manager, double used_by_ms);

/* Once the transfer will touch the pools no more, done or not, and in any order. `restored` is the
 * length of the prefix that a restore has made whole, or 0. */
void leases_end_transfer(LeaseManager *manager, const Transfer *transfer, int restored);

/* Whether a lease is held back by a transfer. */
bool leases_awaits_disk(const LeaseManager *manager);

/* For a stop: ends every lease, and has leases_save_idle() go through all prefixes again. */
void leases_wind_up(LeaseManager *manager);

/* Sets the pools' use. What is neither free nor evictable counts as leased, so a leak shows. */
void leases_report(const LeaseManager *manager, CacheVitals *vitals);

/* Pages and slots that no lease holds: free, or evictable. */
int leases_spare_pages(const LeaseManager *manager);
int leases_spare_slots(const LeaseManager *manager);
