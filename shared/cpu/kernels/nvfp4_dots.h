/* NVFP4 over dot_bytes. A lane's four bytes must share a scale, so a block's halves are parted. */
#pragma once

#include "cpu/kernels/vector.h"

#define NVFP4_SHRINK ((float)E4M3_SHRINK)

typedef struct {
    Words codes[2][4]; /* [half][j]: columns 4j to 4j + 3 */
    Floats scales[2];
} Nvfp4Weights;

INLINE void unpack_nvfp4(const Nvfp4Block *block, int lane, Nvfp4Weights *w) {
    UNROLL for (size_t j = 0; j < 2; j++) {
        Words a = load_words(block->codes[2 * j][lane]);
        Words b = load_words(block->codes[2 * j + 1][lane]);
        const Words halves[] = {(a & 0xFFFF) | b << 16, a >> 16 | (b & 0xFFFF0000)};
        UNROLL for (int half = 0; half < 2; half++) {
            w->codes[half][j] = fp4_to_bytes(halves[half] & LOW_NIBBLES);
            w->codes[half][2 + j] = fp4_to_bytes(halves[half] >> 4 & LOW_NIBBLES);
        }
    }
    Words scales = (Words)load_bf16((const uint16_t *)block->scales[lane]);
    w->scales[0] = widen_f16(scales >> 9 & 0x3F80);
    w->scales[1] = widen_f16(scales >> 17 & 0x3F80);
}

INLINE Floats dot_half(const Nvfp4Weights *w, size_t half, const QuantBlock *x) {
    return to_floats(dot_bytes(x->offsets[half] + (Ints){0}, w->codes[half], 4, 2 * NVFP4_BIAS,
                               x->codes + 16 * half));
}

INLINE void multiply_nvfp4(const Nvfp4Weights *w, int vectors, const QuantBlock *x, int rows,
                           float *sums) {
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            Floats low = dot_half(&w[v], 0, &x[r]), high = dot_half(&w[v], 1, &x[r]);
            Floats both = fused(high, w[v].scales[1], low * w[v].scales[0]);
            float *sum = sums + (r * TILE_ROWS + v * LANES);
            store(sum, fused(both, splat(x[r].scale), load(sum)));
        }
    }
}
