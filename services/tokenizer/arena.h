/* Memory that is released all at once. A zeroed arena is empty and ready for use. */
#pragma once

#include "base/memory.h"

typedef struct ArenaBlock ArenaBlock;

typedef struct {
    ArenaBlock *blocks; /* the one being filled comes first */
    size_t used;        /* bytes handed out since the last reset */
} Arena;

/* Unwritten bytes, aligned for pointers and doubles. */
void *arena_take(Arena *arena, size_t bytes) NEVER_NULL;
void *arena_copy(Arena *arena, const void *data, size_t bytes) NEVER_NULL;

/* Keeps one block, so that an ordinary request touches no fresh pages. */
void arena_reset(Arena *arena);
void arena_free(Arena *arena);
