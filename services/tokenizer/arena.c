#include "arena.h"

#include <string.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)0)
#endif

enum { BLOCK_BYTES = 2 << 20, ALIGNMENT = 8 };

struct ArenaBlock {
    ArenaBlock *next;
    size_t capacity, filled;
    char bytes[];
};

static ArenaBlock *add_block(ArenaBlock **link, size_t capacity) {
    ArenaBlock *block = xmalloc(sizeof *block + capacity);
    *block = (ArenaBlock){.next = *link, .capacity = capacity};
    ASAN_POISON_MEMORY_REGION(block->bytes, capacity);
    return *link = block;
}

void *arena_take(Arena *arena, size_t bytes) {
    size_t padded = ROUND_UP(bytes, ALIGNMENT);
    ArenaBlock *block = arena->blocks ? arena->blocks : add_block(&arena->blocks, BLOCK_BYTES);
    if (padded > block->capacity - block->filled)
        block = padded > BLOCK_BYTES / 4 ? add_block(&block->next, padded)
                                         : add_block(&arena->blocks, BLOCK_BYTES);
    char *taken = block->bytes + block->filled;
    block->filled += padded;
    arena->used += padded;
    ASAN_UNPOISON_MEMORY_REGION(taken, bytes);
    return taken;
}

void *arena_copy(Arena *arena, const void *data, size_t bytes) {
    void *copy = arena_take(arena, bytes);
    return bytes ? memcpy(copy, data, bytes) : copy;
}

static void free_blocks(ArenaBlock *block) {
    while (block) {
        ArenaBlock *next = block->next;
        free(block);
        block = next;
    }
}

void arena_reset(Arena *arena) {
    ArenaBlock *kept = arena->blocks;
    if (!kept)
        return;
    free_blocks(kept->next);
    kept->next = NULL;
    kept->filled = arena->used = 0;
    ASAN_POISON_MEMORY_REGION(kept->bytes, kept->capacity);
}

void arena_free(Arena *arena) {
    free_blocks(arena->blocks);
    *arena = (Arena){0};
}
