/* The disk tier: a thread that carries out the lease manager's transfers, and the deadlines that
 * keep a slow or dead disk from holding requests up. All calls are for the event loop's thread. */
#pragma once

#include <event2/event.h>

#include "disk/store.h"
#include "leases.h"
#include "model/model.h"

typedef struct {
    int idle_ms;     /* a prefix is saved when it has been unused for this long */
    int patience_ms; /* that a lease waits for saves, and that a transfer may stand still */
    int stop_ms;     /* for the saves at a stop */
} TierTimes;

typedef struct Tier Tier;

/* Takes over the store, and is the only user of the model's backend until it is closed. */
Tier *tier_open(struct event_base *events, LeaseManager *leases, const Model *model,
                DiskStore *store, TierTimes times);

/* Before the weights are loaded: checks the options' folder, and readies the weight pool. */
bool tier_prepare(const Model *model, const Options *options, Error *error);

/* After: tier_open() as the options ask. `*tier` is NULL if they ask for none. */
bool tier_start(struct event_base *events, LeaseManager *leases, const Model *model,
                const Options *options, ImageIds *images, Tier **tier, Error *error);

void tier_report(Tier *tier, CacheVitals *vitals);

/* Ends all leases and saves what it holds, the latest first. NULL is fine. */
void tier_close(Tier *tier);
