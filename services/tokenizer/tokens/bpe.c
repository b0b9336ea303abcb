#include "bpe.h"

enum { FIRST_WINDOW = 4096 }; /* of a long word, in units: 32 of the longest tokens known */

/* A token of the word, in a linked list; -1 ends it, and is the id of one that was merged away. */
typedef struct {
    int32_t id, previous, next;
} Symbol;

typedef struct {
    const Vocab *vocabulary;
    Symbol *symbols;
    uint64_t *heap; /* rank << 32 | position, least first; entries may be out of date */
    size_t heap_count;
} Merger;

static void heap_push(Merger *merger, uint64_t entry) {
    size_t at = merger->heap_count++;
    for (; at && merger->heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        merger->heap[at] = merger->heap[(at - 1) / 2];
    merger->heap[at] = entry;
}

static uint64_t heap_pop(Merger *merger) {
    uint64_t *heap = merger->heap, least = heap[0], last = heap[--merger->heap_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < merger->heap_count; at = child) {
        child += child + 1 < merger->heap_count && heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

/* The rank of merging the symbol at `position` with the next, or -1. */
static int32_t rank_at(const Merger *merger, int32_t position) {
    const Symbol *left = &merger->symbols[position];
    return left->id < 0 || left->next < 0 ? -1
                                          : vocabulary_merge_rank(merger->vocabulary, left->id,
                                                                  merger->symbols[left->next].id);
}

static void offer_pair(Merger *merger, int32_t position) {
    int32_t rank = position < 0 ? -1 : rank_at(merger, position);
    if (rank >= 0)
        heap_push(merger, (uint64_t)rank << 32 | (uint64_t)position);
}

/* A token's position stays that of the first that it was merged from, and the list begins at 0. */
static void merge_all(Merger *merger, const int32_t *units, int32_t count) {
    const Merge *merges = merger->vocabulary->merges;
    Symbol *symbols = merger->symbols;
    for (int32_t i = 0; i < count; i++)
        symbols[i] = (Symbol){units[i], i - 1, i + 1 < count ? i + 1 : -1};
    for (int32_t i = 0; i < count; i++)
        offer_pair(merger, i);
    while (merger->heap_count) {
        uint64_t entry = heap_pop(merger);
        int32_t position = (int32_t)(entry & INT32_MAX), rank = rank_at(merger, position);
        if (rank < 0 || merges[rank].result != merges[entry >> 32].result)
            continue;
        Symbol *left = &symbols[position], *right = &symbols[left->next];
        left->id = merges[rank].result;
        left->next = right->next;
        right->id = -1;
        if (left->next >= 0)
            symbols[left->next].previous = position;
        offer_pair(merger, left->previous);
        offer_pair(merger, position);
    }
}

/* Merges `window` units at a time, so that a long word takes linear time and can be left early.
 * A row of tokens is a word's encoding exactly if each neighbouring pair is the encoding of its own
 * units, as pairs within a window are. So each window begins with the last token kept from the one
 * before, and must give that token again. False if it does not: the window was too small. */
static bool merge_windows(Merger *merger, const int32_t *units, size_t count, size_t window,
                          size_t most, IdList *out) {
    const Symbol *symbols = merger->symbols;
    for (size_t start = 0, merged = 0; out->count <= most;) {
        bool is_last = count - start <= window;
        /* In a run of one pattern, the last window's tokens serve again. */
        if (!start || is_last || memcmp(units + start, units + merged, window * sizeof *units) != 0)
            merge_all(merger, units + (merged = start), (int32_t)MIN(window, count - start));
        if (!start)
            ids_push(out, symbols[0].id);
        else if (symbols[0].id != out->ids[out->count - 1])
            return false;
        int32_t at = 0, settled = (int32_t)(is_last ? window : window - window / 8);
        while (symbols[at].next >= 0 && symbols[at].next < settled)
            ids_push(out, symbols[at = symbols[at].next].id);
        if (is_last || !at)
            return is_last;
        start += (size_t)at;
    }
    return true;
}

/* The tokens that merging begins from, which the caller frees. Like the `tokenizers` library, it
 * skips a byte that has no token. */
static int32_t *units_of(const Vocab *vocabulary, Text word, size_t *count) {
    int32_t *units = xmalloc(word.length * sizeof *units);
    *count = 0;
    for (size_t at = 0, end = 0; at < word.length; at = end) {
        text_next(word, &end);
        int32_t whole =
            vocabulary->byte_fallback ? vocabulary_find(vocabulary, text_slice(word, at, end)) : -1;
        if (whole >= 0)
            units[(*count)++] = whole;
        for (; whole < 0 && at < end; at++) {
            units[*count] = vocabulary->byte_tokens[(uint8_t)word.bytes[at]];
            *count += units[*count] >= 0;
        }
    }
    return units;
}

void bpe_encode(const Vocab *vocabulary, Text word, size_t most, IdList *out) {
    int32_t whole = vocabulary->ignore_merges ? vocabulary_find(vocabulary, word) : -1;
    if (whole >= 0) {
        ids_push(out, whole);
        return;
    }
    size_t count, before = out->count;
    AUTO_FREE int32_t *units = units_of(vocabulary, word, &count);
    bool done = !count;
    for (size_t window = MIN(FIRST_WINDOW, count); !done; window = MIN(8 * window, count)) {
        /* Each merge takes one entry from the heap and adds at most two, which bounds its size. */
        Merger merger = {vocabulary, xmalloc(window * sizeof(Symbol)),
                         xmalloc(2 * window * sizeof(uint64_t)), 0};
        out->count = before;
        done = merge_windows(&merger, units, count, window, most, out);
        free(merger.symbols);
        free(merger.heap);
    }
}
