/* The images of a prefill worker's prompts: it encodes them, keeps the latest embeddings by their
 * hashes, and gives a pass their rows and rotary positions. */
#pragma once

#include "image/prompt.h"
#include "model/forward.h"

typedef struct Vision Vision;

/* The rows [start, end) of a prompt. */
typedef struct {
    const int32_t *ids;
    PromptImages images;
    int start, end;
} Chunk;

static inline bool chunk_has_image(const Chunk *chunk, const PromptImage *image) {
    return image->start < chunk->end && image->end > chunk->start;
}

/* What it holds, on the device and for an image's pixels. */
size_t vision_bytes(const Model *model, int chunk_rows);

/* The model has a tower. A step of encoding costs about what a chunk of that many rows does. */
Vision *vision_new(const Model *model, Workspace *workspace, int chunk_rows);
void vision_free(Vision *vision); /* NULL is fine */

/* An image of the chunk that must be encoded before its pass, or NULL. */
const PromptImage *vision_missing(const Vision *vision, const Chunk *chunk);

/* Decodes and scales the image, on the host alone, unless it is being encoded already. One that is
 * half done is given up for it. Fails if its file is broken. */
bool vision_open(Vision *vision, PromptImages images, const PromptImage *image, Error *error);

/* Goes on with the image that is open. True if that is now done. */
bool vision_step(Vision *vision);

/* Gives the rows of a chunk their rotary positions. Its images need no embeddings for this. */
void vision_place(const Vision *vision, const Chunk *chunk, Row *rows);

/* For a pass of `rows` rows that starts with the chunk, none of whose images is missing. */
ImageRows vision_rows(Vision *vision, const Chunk *chunk, int rows, int padded_rows);
