/* Attention over a whole segment in 16-bit integers: x86 multiplies twice as many of those at a
 * time as floats. A piece has one scale, so this serves only queries that see all of it, and which
 * those are depends on their positions alone.
 *
 * A piece's entries keep 12 or 13 bits below its largest. A query's part for one piece, and its
 * weights for the segment, are scaled so that their magnitudes sum to less than 2^18. The products
 * then fit 32 bits.
 *
 * A set that wants it defines HAS_SHORT_ATTENTION, and
 *
 *   dot_shorts(start, a, b)   start + the two products of each lane's shorts
 *   larger_bytes(a, b)        by unsigned byte
 *   round_to_shorts(a, b)     the lanes of a and then of b, rounded
 *   e4m3_widener(exponent)    an E4m3Widener, for a piece with that largest exponent field
 *   widen_e4m3_rows(widener, rows, pairs)
 *                             turns two rows into pairs, times E4M3_GAIN * 2^(18 - exponent) */
#pragma once

#include "cpu/kernels/attention.h"

enum {
    LARGEST_SUM = (1 << 18) - 2 * SEGMENT_TOKENS, /* less what rounding may add */
    /* In a panel. A product needs a register of its own before it is added, unless VNNI adds it. */
    SHORT_ROWS = REGISTERS > 16 ? PANEL_ROWS : 4,
    FEW_QUERIES = PANEL_VECTORS * LANES == PIECE ? 4 : 0, /* whose sums for a piece fit registers */
    /* F16's exponent field for 32. Models with such keys have them in a few dimensions only, and
     * the others would lose too much. */
    LARGE_KEY_EXPONENT = 15 + 5,
};

INLINE void round_row(const float *x, float factor, ShortRow *out) {
    out->scale = 1 / factor;
    UNROLL for (int i = 0; i < PIECE; i += 2 * LANES) {
        Shorts codes = round_to_shorts(load(x + i) * factor, load(x + i + LANES) * factor);
        memcpy(out->codes + i, &codes, sizeof codes);
    }
}

/* The magnitudes of 64 numbers sum to at most 8 times their length. */
INLINE void round_query(const float *x, ShortRow *out) {
    Floats squares = {0};
    EACH(v, PIECE / LANES)
        squares = fused(load(x + v * LANES), load(x + v * LANES), squares);
    round_row(x, (float)LARGEST_SUM / 8 / sqrtf(lane_sum(squares) + 1e-36f), out);
}

/* In stages, so that one query's sums across lanes overlap with the next's. */
INLINE void weigh_scores(int rows, SegmentScratch *scratch, const PartialSoftmax *out) {
    for (int q = 0; q < rows; q++) {
        Floats tops[2] = {splat(-INFINITY), splat(-INFINITY)};
        EACH(v, SEGMENT_TOKENS / LANES)
            tops[v % 2] = larger(tops[v % 2], load(scratch->scores[q] + v * LANES));
        out->largest[q] = lane_max(larger(tops[0], tops[1]));
    }
    for (int q = 0; q < rows; q++) {
        Floats sum = {0}, top = splat(out->largest[q]);
        float *scores = scratch->scores[q];
        _Pragma("GCC unroll 4") for (int i = 0; i < SEGMENT_TOKENS; i += LANES) {
            Floats weights = two_to_the((load(scores + i) - top) * 1.44269504f, 0);
            store(scores + i, weights);
            sum += weights;
        }
        out->total[q] = lane_sum(sum);
    }
    for (int q = 0; q < rows; q++) {
        float factor = MIN((float)INT16_MAX, LARGEST_SUM / out->total[q]);
        EACH(page, SEGMENT_PAGES)
            round_row(&scratch->scores[q][page * PAGE_TOKENS], factor, &scratch->rounded[page][q]);
    }
}

/* Goes through a segment's pieces. While one is widened the next is searched for its largest, and
 * the next segment is fetched: at an even pace, and from its pages side by side. */
typedef struct {
    KvType type;
    const void *const *piece;
    int exponent; /* its largest field */
    const char *ahead[SEGMENT_PAGES];
    size_t fetched; /* of each of those */
} PieceCursor;

INLINE void fetch_lines(PieceCursor *cursor) {
    EACH(page, SEGMENT_PAGES)
        __builtin_prefetch(cursor->ahead[page] + cursor->fetched);
    cursor->fetched += 64;
}

/* Takes the exponent fields of rows 2k and 2k + 1 into the largest so far. */
INLINE void search_rows(KvType type, const uint8_t *piece, size_t k, Words tops[2]) {
    const size_t bytes = 2 * PIECE * (type == KV_F16 ? 2 : 1);
    EACH(i, bytes / sizeof(Words))
        tops[i % 2] = larger_bytes(tops[i % 2], load_words(piece + k * bytes + i * sizeof(Words)) &
                                                    (type == KV_F16 ? 0x7C007C00 : 0x78787878));
}

/* Subnormals have the steps of exponent 1. */
INLINE int largest_exponent(KvType type, const Words tops[2]) {
    Words largest = larger_bytes(tops[0], tops[1]);
    largest = larger_bytes(largest, largest >> 16);
    largest = larger_bytes(largest, largest >> 8) & 0xFF;
    int field = (int)lane_max(to_floats((Ints)largest)) >> (type == KV_F16 ? 2 : 3);
    return MAX(field, 1);
}

INLINE void widen_f16_rows(const uint16_t *rows, float factor, int16_t (*pairs)[2]) {
    EACH(v, PIECE / LANES) {
        Words a = (Words)fused(load_f16(rows + v * LANES), splat(factor), splat(ROUNDER));
        Words b = (Words)fused(load_f16(rows + PIECE + v * LANES), splat(factor), splat(ROUNDER));
        Words both = (a & 0xFFFF) | b << 16;
        memcpy(pairs[v * LANES], &both, sizeof both);
    }
}

/* c[row][0..PIECE) += a[row] * the piece. */
typedef struct {
    const ShortRow *a;
    float *c;
    size_t c_stride;
    bool is_first; /* c starts from zero */
} ShortMatmul;

INLINE void add_short_sums(const ShortMatmul *p, int row, int column, const Ints *sums,
                           float scale) {
    float *c = p->c + row * p->c_stride + column;
    Floats factor = splat(p->a[row].scale * scale);
    EACH(v, PANEL_VECTORS)
        store(c + v * LANES,
              fused(to_floats(sums[v]), factor, p->is_first ? splat(0) : load(c + v * LANES)));
}

/* Fills scratch->pairs, and returns the value of a code. Given a constant number of `rows`, it
 * multiplies those instead, so that memory is never left idle. */
INLINE float widen_piece(KvType type, size_t rows, const ShortMatmul *p, PieceCursor *at,
                         SegmentScratch *scratch) {
    PieceCursor cursor = *at;
    const void *piece = cursor.piece[0], *next = cursor.piece[1];
    /* An F16 lies below 2^(exponent - 14). */
    float step = (float)(1u << cursor.exponent) *
                 (type == KV_F16 ? 0x1p-27f : 0x1p-18f / E4M3_GAIN / E4M3_SHRINK);
    E4m3Widener widener = e4m3_widener(cursor.exponent);
    Words tops[2] = {0};
    Ints sums[FEW_QUERIES + 1][PANEL_VECTORS] = {0};
    for (size_t k = 0; k < PIECE / 2; k++) {
        if (k % ((type == KV_F16 ? 1 : 2) * (rows ? 1 : 2)) == 0) /* or the products fetch half */
            fetch_lines(&cursor);
        search_rows(type, next, k, tops);
        int16_t held[PIECE][2], (*pairs)[2] = rows ? held : scratch->pairs[k];
        if (type == KV_F16)
            widen_f16_rows((const uint16_t *)piece + 2 * k * PIECE, 1 / step, pairs);
        else
            widen_e4m3_rows(&widener, (const uint8_t *)piece + 2 * k * PIECE, pairs);
        EACH(r, rows)
            EACH(v, PANEL_VECTORS)
                sums[r][v] = dot_shorts(sums[r][v], (Shorts)splat_codes(p->a[r].codes + 2 * k),
                                        (Shorts)load_words(pairs[v * LANES]));
    }
    EACH(r, rows)
        add_short_sums(p, (int)r, 0, sums[r], step);
    at->piece++;
    at->exponent = largest_exponent(type, tops);
    at->fetched = cursor.fetched;
    return step;
}

INLINE float take_piece(size_t rows, const ShortMatmul *p, PieceCursor *cursor,
                        SegmentScratch *scratch) {
    return cursor->type == KV_F16 ? widen_piece(KV_F16, rows, p, cursor, scratch)
                                  : widen_piece(KV_FP8, rows, p, cursor, scratch);
}

/* The first panel fetches the half of a piece's worth that the widening has left. */
INLINE void multiply_short_panel(int rows, const ShortMatmul *p, int first_row, PieceCursor *cursor,
                                 const SegmentScratch *scratch, float scale) {
    enum { FETCH_STEP = 2 * PIECE / (PANEL_VECTORS * LANES) }; /* for F16, and twice it for FP8 */
    const ShortRow *a = p->a + first_row;
    for (int column = 0; column < PIECE; column += PANEL_VECTORS * LANES) {
        Ints sums[SHORT_ROWS][PANEL_VECTORS] = {0};
        UNROLL for (size_t k = 0; k < PIECE / 2; k++) {
            if (k % FETCH_STEP == 0 && first_row == 0 &&
                (k / FETCH_STEP % 2 || cursor->type == KV_F16))
                fetch_lines(cursor);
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
        EACH(r, rows)
            add_short_sums(p, first_row + (int)r, column, sums[r], scale);
    }
}

KERNEL void multiply_short_piece(int rows, const ShortMatmul *p, PieceCursor *cursor,
                                 SegmentScratch *scratch) {
    UNROLL for (int few = 1; few <= FEW_QUERIES; few++) {
        if (few == rows) {
            take_piece(few, p, cursor, scratch);
            return;
        }
    }
    float scale = take_piece(0, p, cursor, scratch);
    int row = 0;
    for (; row + SHORT_ROWS <= rows; row += SHORT_ROWS)
        multiply_short_panel(SHORT_ROWS, p, row, cursor, scratch, scale);
    UNROLL for (int rest = 1; rest < SHORT_ROWS; rest++) /* a constant height for each panel */
        if (rest == rows - row) multiply_short_panel(rest, p, row, cursor, scratch, scale);
}

/* False if the keys are too large. */
KERNEL bool attend_in_shorts(const Segment *segment, SegmentScratch *scratch,
                             const PartialSoftmax *out) {
    int rows = segment->query_count;
    size_t dim = segment->head_dim, pieces = dim / PIECE;
    PieceOrder order;
    order_pieces(segment, SEGMENT_PAGES, order);
    Words tops[2] = {0};
    for (size_t k = 0; k < PIECE / 2; k++)
        search_rows(segment->type, order[0], k, tops);
    PieceCursor cursor = {segment->type, order, .exponent = largest_exponent(segment->type, tops)};
    EACH(page, SEGMENT_PAGES)
        cursor.ahead[page] = segment->next[page] ? segment->next[page] : segment->blocks[page];

    for (int q = 0; q < rows; q++)
        for (size_t i = 0; i < pieces; i++)
            round_query(segment->queries + q * dim + i * PIECE, &scratch->rounded[i][q]);
    for (size_t page = 0; page < SEGMENT_PAGES; page++) {
        for (size_t i = 0; i < pieces; i++) {
            if (cursor.exponent >= LARGE_KEY_EXPONENT)
                return false;
            ShortMatmul keys = {scratch->rounded[i], &scratch->scores[0][page * PAGE_TOKENS],
                                SEGMENT_TOKENS, i == 0};
            multiply_short_piece(rows, &keys, &cursor, scratch);
        }
    }
    weigh_scores(rows, scratch, out);
    for (size_t page = 0; page < SEGMENT_PAGES; page++) {
        for (size_t i = 0; i < pieces; i++) {
            ShortMatmul values = {scratch->rounded[page], out->sums + i * PIECE, dim, page == 0};
            multiply_short_piece(rows, &values, &cursor, scratch);
        }
    }
    return true;
}

KERNEL void attend_either_way(const Segment *segment, SegmentScratch *scratch,
                              const PartialSoftmax *out) {
    bool is_whole = segment->firsts[0] == 0 && segment->ends[0] == SEGMENT_TOKENS;
    if (!is_whole || !attend_in_shorts(segment, scratch, out))
        attend_in_floats(segment, scratch, out);
}
