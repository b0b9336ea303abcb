/* The disk tier as the options ask for it. docs/reference/cache.md has the whole picture. */
#pragma once

#include "tier.h"

/* Before the weights are loaded: checks the folder, and readies the weight pool. */
bool disk_prepare(const Model *model, const Options *options, Error *error);

/* After. `*tier` is NULL if the options ask for none. */
bool disk_open(struct event_base *events, Ledger *ledger, const Model *model,
               const Options *options, Tier **tier, Error *error);
