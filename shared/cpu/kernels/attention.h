/* Attention over one segment. Scores and outputs are both products with square pieces of a page. */
#pragma once

#include "cpu/kernels/segment.h"

typedef enum { PIECE_E4M3, PIECE_F16, PIECE_F32 } PieceType;

/* c[row][0..PIECE) += a[row][k] * piece[k][0..PIECE), for k ascending in [first, end). */
typedef struct {
    const void *piece;
    const void *next; /* as stored: fetched meanwhile */
    int first, end;
    const float *a;
    float *c;
    size_t a_stride, c_stride;
} PieceProduct;

INLINE Floats load_piece(PieceType type, const void *piece, int at) {
    if (type == PIECE_F32)
        return load((const float *)piece + at);
    return type == PIECE_F16 ? load_f16((const uint16_t *)piece + at)
                             : load_e4m3((const uint8_t *)piece + at);
}

INLINE void prefetch_piece_row(PieceType type, const void *piece, int k) {
    size_t row_bytes = type == PIECE_F16 ? 2 * PIECE : PIECE;
    for (size_t at = 0; type != PIECE_F32 && at < row_bytes; at += 64)
        __builtin_prefetch((const char *)piece + k * row_bytes + at);
}

INLINE void multiply_panel(PieceType type, int rows, const PieceProduct *p, int first_row) {
    const float *a = p->a + first_row * p->a_stride;
    float *c = p->c + first_row * p->c_stride;
    for (int column = 0; column < PIECE; column += PANEL_VECTORS * LANES) {
        Floats sums[PANEL_ROWS][PANEL_VECTORS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = load(c + r * p->c_stride + (column + v * LANES));
        for (int k = p->first; k < p->end; k++) {
            prefetch_piece_row(type, p->next, k);
            Floats b[PANEL_VECTORS];
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) b[v] =
                load_piece(type, p->piece, k * PIECE + column + v * LANES);
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
                sums[r][v] = fused(splat(a[r * p->a_stride + k]), b[v], sums[r][v]);
        }
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
            store(c + r * p->c_stride + (column + v * LANES), sums[r][v]);
    }
}

INLINE void multiply_rows(PieceType type, int rows, const PieceProduct *p) {
    int row = 0;
    for (; row + PANEL_ROWS <= rows; row += PANEL_ROWS)
        multiply_panel(type, PANEL_ROWS, p, row);
    UNROLL for (int rest = 1; rest < PANEL_ROWS; rest++) /* a constant height for each panel */
        if (rest == rows - row) multiply_panel(type, rest, p, row);
}

KERNEL void multiply_widened(int rows, const PieceProduct *p) {
    multiply_rows(PIECE_F32, rows, p);
}

/* One panel reads the piece as it is stored; more share a widened copy. */
INLINE void multiply_stored(PieceType type, int rows, PieceProduct p, SegmentScratch *scratch) {
    if (rows <= PANEL_ROWS) {
        multiply_rows(type, rows, &p);
        return;
    }
    for (int k = p.first; k < p.end; k++) {
        prefetch_piece_row(type, p.next, k);
        UNROLL for (int i = 0; i < PIECE; i += LANES)
            store(&scratch->piece[k][i], load_piece(type, p.piece, k * PIECE + i));
    }
    p.piece = scratch->piece;
    multiply_widened(rows, &p);
}

KERNEL void multiply_piece(KvType type, int rows, const PieceProduct *p, SegmentScratch *scratch) {
    if (type == KV_F16)
        multiply_stored(PIECE_F16, rows, *p, scratch);
    else
        multiply_stored(PIECE_E4M3, rows, *p, scratch);
}

KERNEL void attend(const Segment *segment, SegmentScratch *scratch, const Partial *out) {
#if defined(HAS_ATTEND_WHOLE)
    if (segment->type == KV_FP8 && segment->first == 0 && segment->ends[0] == SEGMENT_TOKENS) {
        attend_whole(segment, scratch, out);
        return;
    }
#endif
    int rows = segment->query_count, end = 0;
    for (int q = 0; q < rows; q++)
        end = MAX(end, segment->ends[q]);
    size_t dim = segment->head_dim, pieces = dim / PIECE, pages = CEIL_DIV(end, PAGE_TOKENS);
    PieceOrder order;
    order_pieces(segment, pages, order);
    const void **piece = order;

    for (int q = 0; q < rows; q++)
        memset(scratch->scores[q], 0, pages * PAGE_TOKENS * sizeof(float));
    for (size_t page = 0; page < pages; page++) {
        for (size_t i = 0; i < pieces; i++, piece++) {
            PieceProduct keys = {.piece = piece[0],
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
        soften(scratch->scores[q], segment->first, segment->ends[q], (int)pages * PAGE_TOKENS,
               &out->largest[q], &out->total[q]);

    memset(out->sums, 0, rows * dim * sizeof(float));
    for (size_t page = 0; page < pages; page++) {
        for (size_t i = 0; i < pieces; i++, piece++) {
            /* Entries that no query sees may be NaNs, so a zero weight would not hide them. */
            PieceProduct values = {.piece = piece[0],
                                   .next = piece[1],
                                   .first = page == 0 ? segment->first : 0,
                                   .end = MIN(end - (int)page * PAGE_TOKENS, PAGE_TOKENS),
                                   .a = &scratch->scores[0][page * PAGE_TOKENS],
                                   .a_stride = SEGMENT_TOKENS,
                                   .c = out->sums + i * PIECE,
                                   .c_stride = dim};
            multiply_piece(segment->type, rows, &values, scratch);
        }
    }
}

KERNEL void merge(const Partial *into, const Partial *next, int queries, int head_dim) {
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
