/* Byte products for x86 without VNNI, over PMADDUBSW (multiply_pairs) and PMADDWD
 * (multiply_shorts). */
#pragma once

#include "cpu/kernels/vector.h"

INLINE Ints sum_pairs(const Words *w, int count, int largest, const int8_t *codes, int16_t factor) {
    Ints total = {0};
    Shorts sum = {0};
    UNROLL for (int j = 0; j < count; j++, codes += 4) {
        sum += multiply_pairs(w[j], splat_codes(codes));
        if ((j + 1) % pairs_in_short(largest) == 0 || j + 1 == count) {
            total += multiply_shorts(sum, factor + (Shorts){0});
            sum = (Shorts){0};
        }
    }
    return total;
}

/* Whole bytes would saturate, so each nibble is then multiplied on its own. */
INLINE Ints dot_bytes(Ints start, const Words *w, int count, int largest, const int8_t *codes) {
    if (pairs_in_short(largest))
        return start + sum_pairs(w, count, largest, codes, 1);
    Words low[BLOCK_COLUMNS / 4], high[BLOCK_COLUMNS / 4];
    UNROLL for (int j = 0; j < count; j++) {
        low[j] = w[j] & LOW_NIBBLES;
        high[j] = w[j] >> 4 & LOW_NIBBLES;
    }
    return start + sum_pairs(low, count, 15, codes, 1) + sum_pairs(high, count, 15, codes, 16);
}
