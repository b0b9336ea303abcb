/* The points that the IQ1, IQ2 and IQ3 formats choose from.
 *
 * An entry's nibbles 0, 2, 1 and 3 belong to weights 0 to 3. In IQ3 each is that weight's level. In
 * the others its low two bits are, and its high two are the level of the weight four further on. */
#pragma once

#include "backend/format.h"

typedef struct {
    const uint16_t *entries; /* NULL for a format without any; one more may be read */
    int count;
} Codebook;

Codebook format_codebook(Format format);
