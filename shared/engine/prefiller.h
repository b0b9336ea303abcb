/* Computes the uncached suffixes of prompts into their leases, a chunk of rows at a time. */
#pragma once

#include "base/buffer.h"
#include "cache.pb.h"
#include "engine/sizes.h"
#include "image/prompt.h"

typedef struct Prefiller Prefiller;

typedef struct {
    const Lease *lease;
    const int32_t *ids;
    int count;
    int computed;    /* starts at the lease's `cached` */
    int rope_shift;  /* see Sequence */
    float device_ms; /* its rows' share of the passes so far */

    PromptImages images; /* all of them; those past `computed` have their files */
    int images_encoded;
    float encode_ms; /* from their files to their embeddings */

    int scored_rows, top_logprobs, vocab_limit; /* as in PrefillJob */
    Buffer logprobs; /* each pass appends those of its scored rows; the caller's to free */
} Prompt;

/* Whether an image lies in its next so many rows. */
bool prompt_has_image_within(const Prompt *prompt, int rows);

/* Whether it has computed a part of an image, and not the rest. */
bool prompt_is_inside_image(const Prompt *prompt);

Prefiller *prefiller_new(const Model *model, int chunk_rows, Error *error);
void prefiller_free(Prefiller *prefiller); /* NULL is fine */

/* Comes before each prefiller_run() whose first prompt has images, and needs no turn on the device.
 * Gives NULL, or an image that can't be encoded, as its file is broken. */
const PromptImage *prefiller_prepare(Prefiller *prefiller, Prompt *first, Error *error);

/* One pass, over up to MAX_PREFILL_BATCH prompts. Each in turn takes as many of the chunk's rows as
 * it can, and must get one. When it returns, each lease holds the KV, MTP rows and planned
 * snapshots up to `computed`, and its slot the state and hidden vector there.
 *
 * Only the first prompt may have images in its rows. While one of those lacks its embeddings, this
 * takes a step of encoding in place of the pass. */
bool prefiller_run(Prefiller *prefiller, Prompt *const *prompts, int count, Error *error);

static inline bool prefiller_step(Prefiller *prefiller, Prompt *prompt, Error *error) {
    return prefiller_run(prefiller, &prompt, 1, error);
}
