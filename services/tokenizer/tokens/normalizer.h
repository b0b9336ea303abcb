/* The normalizers of tokenizer.json that WordPiece and Unigram models use. */
#pragma once

#include "base/buffer.h"
#include "regex.h"

typedef struct NormalizerStep NormalizerStep;

/* A zeroed one changes nothing. */
typedef struct {
    NormalizerStep *steps;
    size_t count;
} Normalizer;

/* Appends one step, which is no Sequence. Keeps nothing of the JSON. */
bool normalizer_add(Normalizer *normalizer, Arena *arena, json_object *step, Error *error);
void normalizer_free(Normalizer *normalizer);

/* Replaces *text by a text that may lie in `storage`, which starts empty. */
bool normalizer_apply(const Normalizer *normalizer, Text *text, Buffer *storage, Error *error);

/* The Lowercase step alone. The result is `text` itself, or lies in `storage`. */
Text lower_case(Text text, Buffer *storage);
