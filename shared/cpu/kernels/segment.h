/* What attention in floats and in integers share. */
#pragma once

#include "cpu/kernels/rows.h"

enum {
    PANEL_ROWS = 6, /* a panel of PANEL_ROWS x PANEL_VECTORS sums fills the registers */
    PANEL_VECTORS = REGISTERS / 8,
};

/* The pieces in the order of use: all keys, all values, and one more that is safe to prefetch. */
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
    order[count] = order[0];
}

/* Turns scores [first, end) into weights, and the others below `count` into zeros. */
INLINE void soften(float *scores, int first, int end, int count, float *largest, float *total) {
    for (int i = 0; i < first; i++)
        scores[i] = -INFINITY;
    for (int i = MAX(end, 0); i < count; i++)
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
