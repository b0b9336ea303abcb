/* The pass of a vision tower, from an image's tiles to the embeddings of its tokens. A large image
 * costs more than a prefill chunk, so the pass goes in steps, and other work can come between. */
#pragma once

#include "image/patches.h"
#include "model/forward.h"

typedef struct Tower Tower;

/* What tower_new() adds to the workspace. */
size_t tower_bytes(const Model *model);

/* A step does about `step_flops` of arithmetic. */
Tower *tower_new(const Model *model, Workspace *workspace, double step_flops);
void tower_free(Tower *tower); /* NULL is fine */

/* Drops what it was doing. Token i will be row (first_row + i) % ring_rows of `ring`, which is
 * [ring_rows][the model's hidden size]. The tiles must last until it is done. */
void tower_begin(Tower *tower, const Tiles *tiles, float *ring, int ring_rows, int first_row);

/* True after the last. The device may still be working. */
bool tower_step(Tower *tower);
