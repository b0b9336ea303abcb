/* Gives a loaded model the forms that quantised checkpoints have. */
#pragma once

#include "model/model.h"

typedef enum {
    RECAST_NONE,
    RECAST_SPLIT, /* the same weights, with each fused matrix in parts */
    RECAST_MIXED, /* random parts in many formats, KV scales, and GGUF's order of value heads */
} Recast;

/* A config for RECAST_MIXED: random weights, in rows that hold whole blocks of every format. */
ModelConfig recast_widen(const ModelConfig *config);

/* The new matrices go after the first `used` bytes of the weight pool, which must have room. */
void recast_model(Model *model, Recast recast, size_t used);
