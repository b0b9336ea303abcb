/* Attention over one segment. Scores and outputs are both matmuls with square pieces of a page. */
#pragma once

#include "cpu/kernels/rows.h"

enum {
    /* A panel of PANEL_ROWS x PANEL_VECTORS sums fills the registers, with its operands. */
    PANEL_ROWS = SPLAT_RUN > 1 ? 4 : 6,
    PANEL_VECTORS = REGISTERS / 8,
};

/* The pieces in the order of use: all keys, all values, and one more to prefetch. */
typedef const void *PieceOrder[2 * SEGMENT_PAGES * MAX_HEAD_DIM / PIECE + 1];

INLINE void order_pieces(const Segment *segment, size_t pages, PieceOrder order) {
    size_t pieces = segment->head_dim / PIECE, count = 0;
    size_t piece_bytes = (size_t)PIECE * PIECE * (segment->type == KV_F16 ? 2 : 1);
    memset((void *)order, 0, sizeof(PieceOrder));
    for (size_t half = 0; half < 2; half++)
        for (size_t page = 0; page < pages; page++)
            for (size_t i = 0; i < pieces; i++)
                order[count++] =
                    (const char *)segment->blocks[page] + (half * pieces + i) * piece_bytes;
    order[count] = segment->next[0] ? segment->next[0] : order[0];
    for (size_t i = 0; i <= count; i++) /* so that the misses in the TLB overlap */
        for (size_t at = 0; at < piece_bytes; at += 4096)
            __builtin_prefetch((const char *)order[i] + at, 0, 2);
}

/* Turns scores [first, end) into weights, and the others below `count` into zeros. */
INLINE void soften(float *scores, int first, int end, int count, float *largest, float *total) {
    for (int i = 0; i < first; i++)
        scores[i] = -INFINITY;
    for (int i = end; i < count; i++)
        scores[i] = -INFINITY;
    Floats top = splat(-INFINITY), sum = {0};
    for (int i = 0; i < count; i += LANES)
        top = larger(top, load(scores + i));
    *largest = lane_max(top);
    float shift = end > first ? *largest : 0;
    for (int i = 0; i < count; i += LANES) {
        Floats weights = exponential(load(scores + i) - shift);
        store(scores + i, weights);
        sum += weights;
    }
    *total = lane_sum(sum);
}

typedef enum { PIECE_E4M3, PIECE_F16, PIECE_F32 } PieceType;

/* c[row][0..PIECE) += a[row][k] * piece[k][0..PIECE), for k ascending in [first, end). */
typedef struct {
    const void *piece;
    const void *next; /* as stored: fetched meanwhile */
    int first, end;
    const float *a;
    float *c;
    size_t a_stride, c_stride;
} PieceMatmul;

INLINE size_t entry_bytes(PieceType type) {
    return type == PIECE_F32 ? 4 : type == PIECE_F16 ? 2 : 1;
}

INLINE void load_piece(PieceType type, const void *piece, size_t at, Floats out[PANEL_VECTORS]) {
#if defined(HAS_RUN_LOADS)
    if (type == PIECE_F16)
        load_f16_run((const uint16_t *)piece + at, out);
    if (type == PIECE_E4M3)
        load_e4m3_run((const uint8_t *)piece + at, out);
    if (type != PIECE_F32)
        return;
#endif
    UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++, at += LANES) out[v] =
        type == PIECE_F32   ? load((const float *)piece + at)
        : type == PIECE_F16 ? load_f16((const uint16_t *)piece + at)
                            : load_e4m3((const uint8_t *)piece + at);
}

/* Part `at` of so many of a piece. Its halves take turns, since two streams come faster than one.
 */
INLINE void prefetch_piece_part(PieceType type, const void *piece, size_t at, size_t parts) {
    size_t bytes = (size_t)PIECE * PIECE * entry_bytes(type), part = bytes / parts;
    const char *from = (const char *)piece + at % 2 * (bytes / 2) + at / 2 * part;
    if (type == PIECE_F32)
        return;
    READ_AGAIN(from);
    UNROLL for (size_t i = 0; i < part; i += 64) __builtin_prefetch(from + i, 0, 2);
}

enum { PIECE_VECTORS = PIECE / LANES };

/* Adds the terms of the piece's `run` rows from k on. The first four numbers are constants. */
INLINE void add_panel_terms(PieceType type, size_t rows, size_t vectors, size_t run,
                            const PieceMatmul *p, const float *a, size_t k, size_t column,
                            Floats sums[PANEL_ROWS][PIECE_VECTORS]) {
    const size_t pass = column / (vectors * LANES), passes = PIECE_VECTORS / vectors;
    if (run == SPLAT_RUN)
        prefetch_piece_part(type, p->next, (pass * PIECE + k) / run, passes * PIECE / run);
    const char *piece = (const char *)p->piece + (k * PIECE + column) * entry_bytes(type);
    READ_AGAIN(piece);
    EACH(i, run) {
        UNROLL for (size_t first = 0; first < vectors; first += PANEL_VECTORS) {
            Floats b[PANEL_VECTORS];
            KEEP_ORDER();
            load_piece(type, piece, i * PIECE + first * LANES, b);
            EACH(r, rows) {
                const float *factors = a + r * p->a_stride + k;
                Floats factor = run == SPLAT_RUN ? splat_nth(factors, i) : splat(factors[i]);
                EACH(v, PANEL_VECTORS)
                    sums[r][first + v] = fused(factor, b[v], sums[r][first + v]);
            }
        }
    }
}

/* A panel of few rows is wider, so that it has sums enough to hide the latency of `fused`. */
INLINE void multiply_panel(PieceType type, size_t rows, const PieceMatmul *p, int first_row) {
    const size_t vectors = MIN(PIECE_VECTORS, PANEL_VECTORS * (rows == 1 ? 4 : rows == 2 ? 2 : 1));
    const float *a = p->a + first_row * p->a_stride;
    float *c = p->c + first_row * p->c_stride;
    for (size_t column = 0; column < PIECE; column += vectors * LANES) {
        Floats sums[PANEL_ROWS][PIECE_VECTORS];
        EACH(r, rows)
            EACH(v, vectors)
                sums[r][v] = load(c + r * p->c_stride + column + v * LANES);
        size_t k = p->first, end = p->end;
        for (; k + SPLAT_RUN <= end; k += SPLAT_RUN)
            add_panel_terms(type, rows, vectors, SPLAT_RUN, p, a, k, column, sums);
        NO_UNROLL for (; SPLAT_RUN > 1 && k < end; k++)
            add_panel_terms(type, rows, vectors, 1, p, a, k, column, sums);
        EACH(r, rows)
            EACH(v, vectors)
                store(c + r * p->c_stride + column + v * LANES, sums[r][v]);
    }
}

INLINE void multiply_rows(PieceType type, int rows, const PieceMatmul *p) {
    int row = 0;
    for (; row + PANEL_ROWS <= rows; row += PANEL_ROWS)
        multiply_panel(type, PANEL_ROWS, p, row);
    UNROLL for (int rest = 1; rest < PANEL_ROWS; rest++) /* a constant height for each panel */
        if (rest == rows - row) multiply_panel(type, rest, p, row);
}

KERNEL void multiply_widened(int rows, const PieceMatmul *p) {
    multiply_rows(PIECE_F32, rows, p);
}

/* One panel reads the piece as it is stored; more share a widened copy. */
INLINE void multiply_stored(PieceType type, int rows, PieceMatmul p, SegmentScratch *scratch) {
    if (rows <= PANEL_ROWS) {
        multiply_rows(type, rows, &p);
        return;
    }
    for (int k = p.first; k < p.end; k++) {
        prefetch_piece_part(type, p.next, k, PIECE);
        UNROLL for (size_t i = 0; i < PIECE; i += (size_t)PANEL_VECTORS * LANES) {
            Floats widened[PANEL_VECTORS];
            load_piece(type, p.piece, (size_t)k * PIECE + i, widened);
            EACH(v, PANEL_VECTORS)
                store(&scratch->piece[k][i + v * LANES], widened[v]);
        }
    }
    p.piece = scratch->piece;
    multiply_widened(rows, &p);
}

KERNEL void multiply_piece(KvType type, int rows, const PieceMatmul *p, SegmentScratch *scratch) {
    if (type == KV_F16)
        multiply_stored(PIECE_F16, rows, *p, scratch);
    else
        multiply_stored(PIECE_E4M3, rows, *p, scratch);
}

KERNEL void attend_in_floats(const Segment *segment, SegmentScratch *scratch,
                             const PartialSoftmax *out) {
    int rows = segment->query_count, first = PAGE_TOKENS, end = 0;
    for (int q = 0; q < rows; q++) {
        first = segment->ends[q] ? MIN(first, segment->firsts[q]) : first;
        end = MAX(end, segment->ends[q]);
    }
    size_t dim = segment->head_dim, pieces = dim / PIECE, pages = CEIL_DIV(end, PAGE_TOKENS);
    PieceOrder order;
    order_pieces(segment, pages, order);
    const void **piece = order;

    for (int q = 0; q < rows; q++)
        memset(scratch->scores[q], 0, pages * PAGE_TOKENS * sizeof(float));
    for (size_t page = 0; page < pages; page++) {
        for (size_t i = 0; i < pieces; i++, piece++) {
            PieceMatmul keys = {.piece = piece[0],
                                .next = piece[1],
                                .end = PIECE,
                                .a = segment->queries + i * PIECE,
                                .a_stride = dim,
                                .c = &scratch->scores[0][page * PAGE_TOKENS],
                                .c_stride = SEGMENT_TOKENS};
            multiply_piece(segment->type, rows, &keys, scratch);
        }
    }

    for (int q = 0; q < rows; q++)
        soften(scratch->scores[q], segment->firsts[q], segment->ends[q], (int)pages * PAGE_TOKENS,
               &out->largest[q], &out->total[q]);

    memset(out->sums, 0, rows * dim * sizeof(float));
    for (size_t page = 0; page < pages; page++) {
        for (size_t i = 0; i < pieces; i++, piece++) {
            /* Entries that no query sees may be NaNs, so a zero weight would not hide them. */
            PieceMatmul values = {.piece = piece[0],
                                  .next = piece[1],
                                  .first = page == 0 ? first : 0,
                                  .end = MIN(end - (int)page * PAGE_TOKENS, PAGE_TOKENS),
                                  .a = &scratch->scores[0][page * PAGE_TOKENS],
                                  .a_stride = SEGMENT_TOKENS,
                                  .c = out->sums + i * PIECE,
                                  .c_stride = dim};
            multiply_piece(segment->type, rows, &values, scratch);
        }
    }
}

KERNEL void merge(const PartialSoftmax *into, const PartialSoftmax *next, int queries,
                  int head_dim) {
    for (int q = 0; q < queries; q++) {
        if (next->largest[q] == -INFINITY)
            continue;
        bool rises = next->largest[q] > into->largest[q];
        float shrink = expf(-fabsf(next->largest[q] - into->largest[q]));
        float old_weight = rises ? shrink : 1, new_weight = rises ? 1 : shrink;
        into->largest[q] = rises ? next->largest[q] : into->largest[q];
        into->total[q] = into->total[q] * old_weight + next->total[q] * new_weight;
        for (int i = q * head_dim; i < (q + 1) * head_dim; i += LANES)
            store(into->sums + i, fused(load(into->sums + i), splat(old_weight),
                                        load(next->sums + i) * new_weight));
    }
}

KERNEL void narrow_kv(KvType type, const float *restrict x, int count, void *restrict out) {
    for (int i = 0; type == KV_F16 && i < count; i++)
        ((uint16_t *)out)[i] = f16_from_float(x[i]);
    for (int i = 0; type == KV_FP8 && i < count; i++)
        ((uint8_t *)out)[i] = e4m3_from_float(x[i]);
}
