/* Attention over a whole segment of FP8, in 16-bit integers: x86 multiplies twice as many of those
 * at a time as floats. A piece has one scale, so this serves only queries that see all of it, and
 * which those are depends on their positions alone.
 *
 * A piece's entries keep 12 bits below its largest, and are exact down to 2^-8 of that. A query
 * keeps 13 bits for each piece, and its weights 13 for each page. PIECE such products fit 32 bits.
 *
 * The including file defines
 *
 *   dot_shorts(start, a, b)   start + the two products of each lane's shorts
 *   larger_bytes(a, b)        by unsigned byte
 *   round_to_shorts(a, b)     the lanes of a and then of b, rounded
 *   widen_to_pairs(piece, next, exponent, scratch)
 *                             fills scratch->pairs with the piece times 2^(18 - exponent), or with
 *                             minus that, and returns which: 1 or -1. Prefetches `next`. */
#pragma once

#include "cpu/kernels/segment.h"

#define HAS_ATTEND_WHOLE

enum {
    LARGEST_ROUNDED = 8191,
    /* In a panel. A product needs a register of its own before it is added, unless VNNI adds it. */
    SHORT_ROWS = REGISTERS > 16 ? PANEL_ROWS : 4,
};

INLINE void round_row(const float *x, ShortRow *out) {
    Floats largest = {0};
    UNROLL for (int i = 0; i < PIECE; i += LANES) largest =
        larger(largest, (Floats)((Words)load(x + i) & 0x7FFFFFFF));
    out->scale = lane_max(largest) * (1.0f / LARGEST_ROUNDED);
    Floats inverse = splat(out->scale > 1e-37f ? 1 / out->scale : 0);
    UNROLL for (int i = 0; i < PIECE; i += 2 * LANES) {
        Shorts codes = round_to_shorts(load(x + i) * inverse, load(x + i + LANES) * inverse);
        memcpy(out->codes + i, &codes, sizeof codes);
    }
}

/* The largest exponent field in a piece. Subnormals have the steps of exponent 1. */
INLINE int largest_exponent(const uint8_t *piece) {
    Words even = {0}, odd = {0};
    _Pragma("GCC unroll 4") for (size_t i = 0; i < (size_t)PIECE * PIECE; i += 2 * sizeof even) {
        even = larger_bytes(even, load_words(piece + i) & 0x7F7F7F7F);
        odd = larger_bytes(odd, load_words(piece + i + sizeof even) & 0x7F7F7F7F);
    }
    Words largest = larger_bytes(even, odd);
    largest = larger_bytes(largest, largest >> 16);
    largest = larger_bytes(largest, largest >> 8) & 0xFF;
    int code = (int)lane_max(to_floats((Ints)largest));
    return MAX(code >> 3, 1);
}

/* c[row][0..PIECE) += a[row] * the piece. */
typedef struct {
    const ShortRow *a;
    float *c;
    size_t c_stride;
    bool is_first; /* c starts from zero */
} ShortProduct;

INLINE void multiply_short_panel(int rows, const ShortProduct *p, int first_row,
                                 const SegmentScratch *scratch, float scale) {
    const ShortRow *a = p->a + first_row;
    for (int column = 0; column < PIECE; column += PANEL_VECTORS * LANES) {
        Ints sums[SHORT_ROWS][PANEL_VECTORS] = {0};
        UNROLL for (size_t k = 0; k < PIECE / 2; k++) {
            Shorts b[PANEL_VECTORS];
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) b[v] =
                (Shorts)load_words(scratch->pairs[k][column + v * LANES]);
            UNROLL for (int r = 0; r < rows; r++) {
                Shorts pair = (Shorts)splat_codes(a[r].codes + 2 * k);
                UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                    sums[r][v] = dot_shorts(sums[r][v], pair, b[v]);
                    IN_REGISTER(sums[r][v]);
                }
            }
        }
        UNROLL for (int r = 0; r < rows; r++) {
            float *c = p->c + (first_row + r) * p->c_stride + column;
            Floats factor = splat(a[r].scale * scale);
            UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++)
                store(c + v * LANES, fused(to_floats(sums[r][v]), factor,
                                           p->is_first ? splat(0) : load(c + v * LANES)));
        }
    }
}

/* piece[1] is the next, which is fetched meanwhile. */
KERNEL void multiply_short_piece(int rows, const ShortProduct *p, const void *const *piece,
                                 SegmentScratch *scratch) {
    int exponent = largest_exponent(piece[0]), row = 0;
    float sign = widen_to_pairs(piece[0], piece[1], exponent, scratch);
    float scale = sign * (float)(1 << exponent) * (0x1p-18f / E4M3_SHRINK);
    for (; row + SHORT_ROWS <= rows; row += SHORT_ROWS)
        multiply_short_panel(SHORT_ROWS, p, row, scratch, scale);
    UNROLL for (int rest = 1; rest < SHORT_ROWS; rest++) /* a constant height for each panel */
        if (rest == rows - row) multiply_short_panel(rest, p, row, scratch, scale);
}

KERNEL void attend_whole(const Segment *segment, SegmentScratch *scratch, const Partial *out) {
    int rows = segment->query_count;
    size_t dim = segment->head_dim, pieces = dim / PIECE;
    PieceOrder order;
    order_pieces(segment, SEGMENT_PAGES, order);
    const void **piece = order;

    for (int q = 0; q < rows; q++)
        for (size_t i = 0; i < pieces; i++)
            round_row(segment->queries + q * dim + i * PIECE, &scratch->rounded[i][q]);
    for (size_t page = 0; page < SEGMENT_PAGES; page++) {
        for (size_t i = 0; i < pieces; i++, piece++) {
            ShortProduct keys = {scratch->rounded[i], &scratch->scores[0][page * PAGE_TOKENS],
                                 SEGMENT_TOKENS, i == 0};
            multiply_short_piece(rows, &keys, piece, scratch);
        }
    }

    for (int q = 0; q < rows; q++) {
        soften(scratch->scores[q], 0, SEGMENT_TOKENS, SEGMENT_TOKENS, &out->largest[q],
               &out->total[q]);
        for (size_t page = 0; page < SEGMENT_PAGES; page++)
            round_row(&scratch->scores[q][page * PAGE_TOKENS], &scratch->rounded[page][q]);
    }
    for (size_t page = 0; page < SEGMENT_PAGES; page++) {
        for (size_t i = 0; i < pieces; i++, piece++) {
            ShortProduct values = {scratch->rounded[page], out->sums + i * PIECE, dim, page == 0};
            multiply_short_piece(rows, &values, piece, scratch);
        }
    }
}
