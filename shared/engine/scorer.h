/* Log-probabilities of given tokens, from rows of logits on the device. */
#pragma once

#include "base/buffer.h"
#include "model/device.h"

typedef struct {
    Backend *backend;
    int stride;               /* of the logits */
    struct RowScores *scores; /* [MAX_TREE_NODES], on the device */
} Scorer;

typedef struct {
    const float *logits;
    const int32_t *rows; /* [count]: that of each token, or NULL for the first so many */
    const int32_t *tokens;
    int count;       /* at most MAX_TREE_NODES */
    int vocab_limit; /* the softmax is over the ids below it */
    int top;         /* alternatives for each token: at most 20 */
} Scoring;

void scorer_init(Scorer *scorer, Workspace *workspace, int stride);

/* Waits for the device, and appends what a Generated's payload has. */
bool scorer_run(const Scorer *scorer, Scoring scoring, Buffer *payload, Error *error);
