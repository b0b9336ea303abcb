/* The ledger's disk: a thread that carries out its transfers, and the deadlines that keep a slow or
 * dead disk from holding requests up. All calls are for the event loop's thread. */
#pragma once

#include <event2/event.h>

#include "../ledger.h"
#include "model/model.h"
#include "store.h"

typedef struct {
    int idle_ms;     /* a prefix is saved when it has been unused for this long */
    int patience_ms; /* that a lease waits for saves, and that a transfer may stand still */
    int stop_ms;     /* for the saves at a stop */
} TierTimes;

typedef struct Tier Tier;

/* Takes over the store, and is the only user of the model's backend until it is closed. */
Tier *tier_open(struct event_base *events, Ledger *ledger, const Model *model, Store *store,
                TierTimes times);

void tier_report(Tier *tier, CacheVitals *vitals);

/* Ends the ledger's leases and saves what it holds, the latest first. NULL is fine. */
void tier_close(Tier *tier);
