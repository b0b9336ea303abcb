/* Finds the neighbours in a list of operations that can share work. */
#pragma once

#include "backend/backend.h"

typedef struct Fused {
    const LinearOp *linear; /* NULL for another kind of operation */
    /* The linear operation after it, if that takes its output. Its last kernel then prepares that
     * input, and writes the output itself only for LINEAR_ADD and for experts. */
    const struct Fused *next;
    /* The linear operation after it, if that takes the same input. It is prepared once for all
     * such siblings, and they may share a launch. Only the last may have a `next`. */
    const struct Fused *sibling;
} Fused;

/* Fills `fused` [list->count]. */
void fuse(const OpList *list, Fused *fused);
