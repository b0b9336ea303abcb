/* Sampling and verification: chooses the tokens of a pass on the device, within each stream's
 * constraint, and brings them and their log-probabilities to the host. */
#pragma once

#include "engine/scorer.h"
#include "model/batcher.h"
#include "stream.h"

typedef struct {
    Backend *backend;
    char *settings, *results; /* on the device: samplers then alterations; paths then tokens */
    uint32_t *masks;
    float *spare_logits;
    Scorer scorer;
    AcceptOp op;
    const float *raw_logits; /* as the model left them, if a stream wants that */
    Buffer staging;
    int count;   /* of streams in the pass */
    Path *paths; /* on the host, after verifier_fetch(): one of each for each stream */
    const Chosen *chosen;
} Verifier;

/* `logits` is [rows][vocab]. */
void verifier_init(Verifier *verifier, Workspace *workspace, float *logits, int rows, int vocab,
                   int max_streams);
void verifier_free(Verifier *verifier);

/* Sends the settings of a batch's streams. */
void verifier_prepare(Verifier *verifier, Stream *const *streams, int count);

static inline bool verifier_needs_masks(const Verifier *verifier) {
    return verifier->op.masks;
}

/* The batcher's own rows must have the trees' tokens. */
void verifier_send_masks(Verifier *verifier, const Batcher *batcher, Stream *const *streams);

/* Adds the operation, which follows the batch's logits. Returns the paths, on the device. */
const Path *verifier_add(Verifier *verifier, OpList *ops, const Batch *batch);

/* Waits for the device. */
bool verifier_fetch(Verifier *verifier, Error *error);

/* Fills the stream's `logprobs` if it wants them, and then waits for the device. Token i of its
 * news came from row rows[i] of the logits. */
bool verifier_score(const Verifier *verifier, Stream *stream, const int32_t *rows, Error *error);
