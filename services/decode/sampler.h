/* Chooses a token from a row of logits. The choice depends only on the logits, the history, the
 * seed and the position, so a draft is accepted exactly when it is what would have been chosen. */
#pragma once

#include "backend/ops.h"
#include "base/buffer.h"
#include "decode.pb.h"

typedef struct {
    const Sampling *settings;
    int vocab;
    /* Only with penalties: */
    int32_t *uses; /* [vocab]: 0 if unseen, else 1 + the times in the reply */
    IdList seen;
    Candidate *candidates; /* [vocab], when the whole row is needed */
} Sampler;

void sampler_init(Sampler *sampler, const Sampling *settings, int vocab);
void sampler_free(Sampler *sampler);

/* Adds a token to the history that the penalties see. */
void sampler_note(Sampler *sampler, int32_t token, bool in_reply);

/* How many of the best logits decide the choice, or 0 if it takes the whole row. */
int sampler_needs_top(const Sampler *sampler);

/* Both overwrite their input. */
int32_t sampler_choose_top(const Sampler *sampler, Candidate *best, int position);
int32_t sampler_choose_row(Sampler *sampler, float *logits, int position);
