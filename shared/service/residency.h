/* Under --idle-unload the gateway says whether a model is to be in memory, by a file in the model's
 * run folder, so that the word holds for a service that starts later too:
 *
 *   the file is   the cache and the workers
 *   empty         load, and serve
 *   absent        start afresh as the same processes, which frees all that they and a GPU's driver
 *                 held, and stand by
 *   not empty     do the same: it holds the LoadFailure of a cache */
#pragma once

#include "base/options.h"

#define RESIDENCY_FILE "model.wanted"

typedef struct {
    bool lacks_memory;
    Error error;
} LoadFailure;

/* Always, without --idle-unload. */
bool residency_is_wanted(const Options *options);

/* For a cache that could not load. */
void residency_report(const Options *options, const LoadFailure *failure);

/* For the gateway. */
bool residency_want(const Options *options, Error *error);
void residency_drop(const Options *options);
bool residency_has_failed(const Options *options, LoadFailure *failure);
