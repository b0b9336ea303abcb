/* Keeps the weight pool on disk as it lies in memory, so that a later start converts nothing. On
 * the host, the file is then the pool. It is only a cache: whatever goes wrong with it, the weights
 * are loaded from the checkpoint. */
#pragma once

#include "model/model.h"
#include "model/recipe.h"

typedef struct WeightCache WeightCache;

/* For a model that has its plan and its pools. `source` is the checkpoint's folder or GGUF file.
 * NULL if these weights are not to be kept, which the functions below accept. */
WeightCache *weight_cache_open(Model *model, const Checkpoint *checkpoint, const char *source,
                               const Options *options);

/* Whether the pool now holds the weights. */
bool weight_cache_restore(WeightCache *cache);

/* Once the pool has been loaded, and while the checkpoint is open. On the host it returns at once.
 */
void weight_cache_save(WeightCache *cache);

/* Before the pool is released. A save that is under way gets a moment to finish. */
void weight_cache_close(WeightCache *cache);
