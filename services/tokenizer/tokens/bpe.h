/* Byte-pair encoding of one word. */
#pragma once

#include "vocabulary.h"

/* Appends the word's ids, and may stop once `out` has more than `most`. */
void bpe_encode(const Vocab *vocabulary, Text word, size_t most, IdList *out);
