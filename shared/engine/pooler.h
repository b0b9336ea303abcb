/* Runs a model that embeds or reranks, with many inputs packed into a pass.
 *
 * It works in steps of about a prefill chunk's arithmetic, so that others can have the device in
 * between. A decoder's step is a chunk of rows, whose KV lies in pages of this process. An encoder
 * needs all the rows of an input at once, so its step is some of the layers. */
#pragma once

#include "engine/sizes.h"
#include "service/inputs.h"

typedef struct Pooler Pooler;

/* Of inputs that are under way. */
typedef struct {
    PackedInputs inputs;
    float *results; /* [count][pooling_width()] */
    int done;       /* inputs that have their result */
    float device_ms;
} PoolProgress;

/* For inputs of up to the plan's `longest_input`. */
Pooler *pooler_new(const Model *model, const Options *options, Error *error);
void pooler_free(Pooler *pooler); /* NULL is fine */

/* Refuses an input that is empty or too long, or has an id outside the vocabulary. */
bool pooler_check(const Pooler *pooler, const PackedInputs *inputs, Error *error);

/* Goes on with inputs that have been checked, until they are all done or pooler_drop() is called.
 * A failure is the device's. */
bool pooler_step(Pooler *pooler, PoolProgress *progress, Error *error);
void pooler_drop(Pooler *pooler);
