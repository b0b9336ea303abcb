/* Several rows by the block formats whose codes lie within 16 of their bias, for AVX2: Q4_0, Q5_0,
 * INT4 and MXFP4 among them. A block is unpacked once, so one kernel serves them all, and a tile's
 * two vectors share each load of an input. The integers, and so the bits, are those of one row. */
#pragma once

#include "cpu/kernels/unpack_lanes.h"
#include "cpu/kernels/x86_pairs.h"

#define RETURN_SMALL_STEP(NAME, name, groups, bytes, ...)                                          \
    if (has_small_codes(__VA_ARGS__) && rows >= SMALL_ROWS)                                        \
    return step_small(unpack_##name, FORMAT_##NAME, groups, bytes, weights, blocks, inputs, rows,  \
                      sums, ahead)

enum { SMALL_ROWS = 4, SMALL_VECTORS = TILE_ROWS / LANES }; /* in a panel */

/* Then a 16-bit sum holds its half of a group: at most 16 * 16 * 127, once the bias is undone. */
INLINE bool has_small_codes(int bias, int largest, int span) {
    return bias && bias <= 16 && largest - bias <= 16 && span == GROUP_WEIGHTS;
}

/* The second offset is spare in these formats. It gets those of a lane's two 16-bit sums. */
INLINE void arrange_for_small_codes(QuantBlock *x, int bias) {
    x->offsets[1] = _mm_cvtsi128_si32(
        _mm_add_epi16(run_offsets(x->codes, bias), run_offsets(x->codes + RUN_WEIGHTS, bias)));
}

typedef struct {
    Words codes[2 * RUN_WORDS][SMALL_VECTORS];
    Floats scales[SMALL_VECTORS];
} SmallGroup;

/* `rows` is a constant. The sums may wrap on the way. */
INLINE void multiply_small_panel(const SmallGroup *group, const QuantBlock *x, size_t rows,
                                 float *sums) {
    UnsignedShorts dots[SMALL_ROWS][SMALL_VECTORS];
    EACH(j, 2 * RUN_WORDS) {
        Words weights[SMALL_VECTORS];
        EACH(v, SMALL_VECTORS) {
            weights[v] = group->codes[j][v];
            IN_REGISTER(weights[v]); /* or each row loads it again */
        }
        EACH(r, rows) {
            Ints codes = splat_codes(x[r].codes + 4 * j);
            EACH(v, SMALL_VECTORS)
                dots[r][v] = j ? add_pairs(dots[r][v], weights[v], codes)
                               : (UnsignedShorts)multiply_pairs(weights[v], codes) +
                                     (UnsignedShorts)splat_codes(&x[r].offsets[1]);
        }
    }
    EACH(r, rows) {
        Floats scale = splat(x[r].scale);
        EACH(v, SMALL_VECTORS) {
            Floats dot = to_floats(multiply_shorts((Shorts)dots[r][v], 1 + (Shorts){0}));
            float *sum = sums + r * TILE_ROWS + v * LANES;
            store(sum, fused(dot, group->scales[v] * scale, load(sum)));
        }
    }
}

__attribute__((noinline)) KERNEL void multiply_small_group(const SmallGroup *group,
                                                           const QuantBlock *x, size_t rows,
                                                           float *restrict sums) {
    for (; rows >= SMALL_ROWS;
         rows -= SMALL_ROWS, x += SMALL_ROWS, sums += SMALL_ROWS * TILE_ROWS) {
        READ_AGAIN(group);
        multiply_small_panel(group, x, SMALL_ROWS, sums);
    }
    UNROLL for (size_t rest = 1; rest < SMALL_ROWS; rest++) /* a constant height for each panel */
        if (rest == rows) multiply_small_panel(group, x, rest, sums);
}

/* See MATMUL_STEP. A row's block has `groups` groups in so many `bytes`. */
INLINE const uint8_t *step_small(void (*unpack)(BlockView, int, int, BlockRun *), Format format,
                                 int groups, size_t bytes, const uint8_t *weights, int count,
                                 const QuantBlock *x, size_t rows, float *sums, Prefetcher *ahead) {
    const uint16_t *codebook = format_codebook(format).entries;
    for (; count > 0; count -= groups, weights += TILE_ROWS * bytes) {
        NO_UNROLL for (int g = 0; g < groups; g++, x += rows) {
            prefetch_ahead(ahead, TILE_ROWS * bytes / groups);
            SmallGroup group;
            NO_UNROLL for (size_t v = 0; v < SMALL_VECTORS; v++) {
                EACH(half, 2) {
                    BlockRun run;
                    unpack(view_lanes(weights, bytes, v * LANES, codebook), g, (int)half, &run);
                    EACH(j, RUN_WORDS)
                        group.codes[half * RUN_WORDS + j][v] = run.codes[j];
                    if (half == 0)
                        group.scales[v] = run.scale;
                }
            }
            multiply_small_group(&group, x, rows, sums);
        }
    }
    return weights;
}
