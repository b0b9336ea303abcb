/* Byte products for x86 without VNNI, over PMADDUBSW (multiply_pairs) and PMADDWD (add_pairs). */
#pragma once

#include "cpu/kernels/vector.h"

/* Each 16-bit sum holds 8 products of at most 31 * 127, so none overflows. */
INLINE Shorts sum_small_bytes(const Words w[4], const int8_t *codes) {
    Shorts sum = multiply_pairs(w[0], splat_codes(codes));
    UNROLL for (size_t j = 1; j < 4; j++) sum += multiply_pairs(w[j], splat_codes(codes + 4 * j));
    return sum;
}

INLINE Ints dot_small_bytes(Ints start, const Words w[4], const int8_t *codes) {
    return start + add_pairs(sum_small_bytes(w, codes), 1);
}

/* Whole bytes would saturate, so each nibble is multiplied on its own. */
INLINE Ints dot_bytes(Ints start, const Words w[4], const int8_t *codes) {
    Words low[4], high[4];
    UNROLL for (int j = 0; j < 4; j++) {
        low[j] = w[j] & LOW_NIBBLES;
        high[j] = w[j] >> 4 & LOW_NIBBLES;
    }
    return dot_small_bytes(start, low, codes) + add_pairs(sum_small_bytes(high, codes), 16);
}
